//! Firewall rulesets in one form, and which of their rules may have dropped a packet.

mod condition;
mod packet;
mod ruleset;
mod walk;

pub use condition::{Condition, DESTINATION_PORT, Field, SOURCE_PORT, TCP_FLAGS, Values};
pub use ruleset::{Action, Chain, Hook, Position, Rule, Ruleset, family};
pub use walk::{Oracle, Walker};
