//! One module for each command.

mod explain;

use anyhow::Result;

use crate::output::Status;

#[derive(clap::Subcommand)]
pub enum Command {
    Explain(explain::Args),
}

impl Command {
    pub fn run(self) -> Result<Status> {
        match self {
            Command::Explain(args) => explain::run(args),
        }
    }
}
