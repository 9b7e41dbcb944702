//! `dropsleuth analyze`.

use std::fs::File;
use std::path::PathBuf;

use anyhow::{Context, Result};
use dropsleuth_core::format;

use crate::output::{OutputArgs, Status};

/// Give the findings of a saved recording
#[derive(clap::Args)]
#[command(after_help = "Example:\n  dropsleuth analyze outage.drops")]
pub struct Args {
    /// A file written by `diagnose --save`
    input: PathBuf,

    #[command(flatten)]
    output: OutputArgs,
}

pub fn run(args: Args) -> Result<Status> {
    let read = || -> Result<_> { Ok(format::read(File::open(&args.input)?)?) };
    let recording = read().with_context(|| format!("cannot read {}", args.input.display()))?;
    args.output.emit(dropsleuth_core::diagnose(&recording), &[])
}
