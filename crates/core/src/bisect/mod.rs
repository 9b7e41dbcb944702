//! The searches behind `bisect`. The caller runs the trials.

pub mod commits;
pub mod offloads;
pub mod queues;
pub mod search;
mod source;
