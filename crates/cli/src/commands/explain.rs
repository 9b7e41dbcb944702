//! `dropsleuth explain`.

use anyhow::Result;
use dropsleuth_core::report::Cause;

use crate::output::{Status, print};
use crate::render::terminal::{Align, Terminal};

/// List the causes of loss
#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<Status> {
    let mut out = Terminal::new();
    let rows = Cause::ALL.iter().map(|cause| vec![cause.name().into(), cause.title().into()]);
    out.table(&[("Cause", Align::Left), ("Meaning", Align::Left)], rows);
    print(&out.finish())?;
    Ok(Status::Done)
}
