add_executable(train_classifier train_classifier.cc)
target_link_libraries(train_classifier PRIVATE mezzo::torch)
