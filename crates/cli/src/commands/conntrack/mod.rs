//! `dropsleuth conntrack`.

mod chart;
mod comparison;
mod grid;
mod plan;
mod show;
mod tables;
mod values;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::output::Status;

const LARGEST_TEXT: u64 = 1 << 30;

/// See a connection table fill, and choose its size and policy
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    sudo dropsleuth conntrack show\n  \
    dropsleuth conntrack plan --table-size 131072 --clients 5 --rate 10000")]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    Show(show::Args),
    Plan(Box<plan::Args>),
}

pub fn run(args: Args) -> Result<Status> {
    match args.command {
        Command::Show(args) => show::run(args),
        Command::Plan(args) => plan::run(*args),
    }
}

fn name_of(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

fn open(path: &Path) -> Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path)?)
    })
}

/// Gives the text of `source`, which was opened from `path`, to `read`.
fn with_text<T>(path: &Path, source: impl Read, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let check = |size: u64| {
        ensure!(size <= LARGEST_TEXT, "it is larger than the limit of 1 GiB");
        Ok(())
    };
    check(path.metadata().map_or(0, |file| file.len()))?;
    let mut bytes = Vec::new();
    source.take(LARGEST_TEXT + 1).read_to_end(&mut bytes)?;
    check(bytes.len() as u64)?;
    read(&dropsleuth_core::parse::clean::decode(&bytes).context("it is not text")?)
}
