mod ledger;
mod precedence;
mod remedies;
pub mod scene;
mod tap_readers;
