//! `dropsleuth tune export`.

use std::path::PathBuf;

use anyhow::Result;
use dropsleuth_core::plan::{Export, export};
use serde_json::{Value, json};

use super::PlanArgs;
use crate::changing::CommonArgs;
use crate::files::{self, Kind};
use crate::output::Status;
use crate::render::document::Tone::{Bold, Dim, Plain};
use crate::render::document::{Document, Section};

/// Write the sysctl.d, udev and libvirt snippets that make a plan last; installs nothing
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  dropsleuth tune export plan.json --out snippets")]
pub struct Args {
    #[command(flatten)]
    plan: PlanArgs,

    /// The directory for the snippets; without it, they are only shown
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn run(args: Args, common: &CommonArgs) -> Result<Status> {
    let export = export(&args.plan.load()?);
    if let Some(out) = &args.out {
        files::make_folder(out)?;
        let paths: Vec<_> = export.files.iter().map(|file| out.join(&file.name)).collect();
        paths.iter().try_for_each(|path| files::check(Some(path), Kind::Snippet))?;
        for (file, path) in export.files.iter().zip(&paths) {
            files::write_whole(path, Kind::Snippet, |to| Ok(to.write_all(file.text.as_bytes())?))?;
        }
    }
    common.emit("Making the plan last", &Shown { export, out: args.out.unwrap_or_default() })
}

struct Shown {
    export: Export,
    out: PathBuf,
}

impl Section for Shown {
    fn json(&self) -> Vec<(&'static str, Value)> {
        vec![("files", json!(self.export.files)), ("left_out", json!(self.export.left_out))]
    }

    fn show(&self, doc: &mut Document) {
        for file in &self.export.files {
            let path = self.out.join(&file.name).display().to_string();
            doc.line(&[(Bold, &path), (Dim, ": "), (Dim, &file.install)]);
            doc.listing(2, file.text.lines().map(|line| vec![(Plain, line.into())]));
            doc.gap();
        }
        match self.export.left_out.is_empty() {
            false => doc.line(&[(Bold, "No file can hold these")]),
            true if self.export.files.is_empty() => doc.line(&[(Plain, "The plan has no steps.")]),
            true => {}
        }
        self.export.left_out.iter().for_each(|line| doc.line(&[(Plain, "  - "), (Plain, line)]));
    }
}
