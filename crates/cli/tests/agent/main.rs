//! `agent`, `history` and `top` as a user runs them, on real faults.

mod http;
mod pages;
mod record;
mod running;
#[path = "../support/mod.rs"]
mod support;
