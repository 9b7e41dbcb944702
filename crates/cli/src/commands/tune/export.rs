//! `dropsleuth tune export`.

use std::path::PathBuf;

use anyhow::Result;
use dropsleuth_core::plan::{Export, export};
use maud::{Markup, html};
use serde_json::{Value, json};

use super::PlanArgs;
use crate::changing::CommonArgs;
use crate::files::{self, Kind};
use crate::output::{Section, Status};
use crate::render::terminal::{BOLD, DIM, PLAIN, Terminal};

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

const LEFT_OUT: &str = "No file can hold these";

impl Section for Shown {
    fn json(&self) -> Vec<(&'static str, Value)> {
        vec![("files", json!(self.export.files)), ("left_out", json!(self.export.left_out))]
    }

    fn text(&self, out: &mut Terminal) {
        for file in &self.export.files {
            let path = self.out.join(&file.name).display().to_string();
            out.line(&[(BOLD, &path), (DIM, ": "), (DIM, &file.install)]);
            file.text.lines().for_each(|line| out.line(&[(PLAIN, "  "), (PLAIN, line)]));
            out.gap();
        }
        match self.export.left_out.is_empty() {
            false => out.line(&[(BOLD, LEFT_OUT)]),
            true if self.export.files.is_empty() => out.line(&[(PLAIN, "The plan has no steps.")]),
            true => {}
        }
        self.export.left_out.iter().for_each(|line| out.line(&[(PLAIN, "  - "), (PLAIN, line)]));
    }

    fn html(&self) -> Markup {
        html! {
            @for file in &self.export.files { h2 { (file.name) } p.muted { (file.install) } pre { (file.text) } }
            @if !self.export.left_out.is_empty() { h2 { (LEFT_OUT) } }
            @for line in &self.export.left_out { p { (line) } }
        }
    }
}
