//! The `dropsleuth` binary.

mod changing;
mod commands;
mod device_arg;
mod files;
mod input;
mod interrupt;
mod output;
mod render;
mod screen;
mod token;
mod trial;
mod window;

use std::process::ExitCode;

use clap::Parser;

use crate::output::Status;

/// Tells where packets were lost, why, exactly how many, and what to change.
#[derive(Parser)]
#[command(name = "dropsleuth", version, max_term_width = 100)]
#[command(after_help = "Start with: sudo dropsleuth diagnose\n\n\
    Exit status: 0 no loss found, 1 loss found, 2 the job could not be done.")]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

fn main() -> ExitCode {
    match Cli::parse().command.run() {
        Ok(Status::Done) => ExitCode::SUCCESS,
        Ok(Status::LossFound) => ExitCode::from(1),
        Ok(Status::Untested) => ExitCode::from(125),
        Err(error) => {
            output::complain(&error);
            ExitCode::from(2)
        }
    }
}
