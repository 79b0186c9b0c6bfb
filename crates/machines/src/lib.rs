//! Built-in Cluster API machine controllers.
