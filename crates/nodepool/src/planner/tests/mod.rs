mod lifecycle;
mod properties;
mod revisions;
mod slips;
mod tokens;
mod tuning;
mod user_provided;
mod world;
