#pragma once

// Numbers as people read them.

#include <cstdint>
#include <string>
#include <string_view>

namespace mezzo::report {

// "20,000".
std::string grouped(std::int64_t number);

// "1 node", "20,000 nodes".
std::string counted(std::int64_t number, std::string_view noun);

// "512 B", "435.6 MB", in powers of 1,000.
std::string byte_size(std::int64_t bytes);

// "92.3%". Only all is "100%", and only nothing is "0%".
std::string percent(double share);
std::string percent(std::int64_t part, std::int64_t whole);

// "2.31e-3", "0", "inf" or "nan".
std::string scientific(double number, int digits = 3);

// Likewise, in the fewest digits that identify the number: "1e-2".
std::string shortest_scientific(double number);

}  // namespace mezzo::report
