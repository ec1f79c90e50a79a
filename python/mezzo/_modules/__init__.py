"""Makes the modules of an initialized model enter its region."""
