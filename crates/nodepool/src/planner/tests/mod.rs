mod brought;
mod lifecycle;
mod properties;
mod revisions;
mod tokens;
mod tuning;
mod world;
