//! Finding and fetching the programs that hostel runs.
