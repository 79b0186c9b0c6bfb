//! Lost state, slips and deletions: none may cost a cluster its data or its nodes.

mod deletions;
mod nodes;
mod slips;
