//! The TuneD profile language.
