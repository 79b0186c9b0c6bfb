mod brought;
mod lifecycle;
mod properties;
mod revisions;
mod slips;
mod tokens;
mod tuning;
mod world;
