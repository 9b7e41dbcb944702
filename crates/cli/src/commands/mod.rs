//! One module for each command.

mod analyze;
mod diagnose;
mod explain;

use anyhow::Result;

use crate::output::Status;

#[derive(clap::Subcommand)]
pub enum Command {
    Diagnose(diagnose::Args),
    Analyze(analyze::Args),
    Explain(explain::Args),
}

impl Command {
    pub fn run(self) -> Result<Status> {
        match self {
            Command::Diagnose(args) => diagnose::run(args),
            Command::Analyze(args) => analyze::run(args),
            Command::Explain(args) => explain::run(args),
        }
    }
}
