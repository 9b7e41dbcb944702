//! `probe` as a user runs it, between namespaces. The truth is the counter of the dropping rule.

mod group;
mod network;
mod pair;
#[path = "../support/mod.rs"]
mod support;
