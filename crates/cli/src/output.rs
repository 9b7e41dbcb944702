//! The flags and the output that all reporting commands share.

use std::cell::RefCell;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use dropsleuth_core::model::Recording;
use dropsleuth_core::redact::Redactor;
use dropsleuth_core::report::{Cause, Report};
use dropsleuth_core::text::printable;
use maud::Markup;
use serde_json::Value;

use crate::files;
use crate::render::redacted::Redacted;
use crate::render::terminal::{LOSS, RISK, Terminal};
use crate::render::{self, html};

/// Of a JSON report that is read back.
pub const LARGEST_REPORT_MIB: u64 = 32;

/// How a command that did its job ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Done,
    LossFound,
    /// No loss was found, but too little was checked for that to mean anything.
    Inconclusive,
    /// `--fail-on` could not tell, so `git bisect run` is to skip this revision.
    Untested,
}

impl Status {
    pub fn of(report: &Report) -> Self {
        match report.inconclusive {
            _ if report.has_loss() => Status::LossFound,
            Some(_) => Status::Inconclusive,
            None => Status::Done,
        }
    }
}

/// What a command shows besides its findings, in each of the three forms.
pub trait Section {
    /// Extra top-level keys of the JSON report.
    fn json(&self) -> Vec<(&'static str, Value)>;

    fn text(&self, out: &mut Terminal);

    /// A fragment of the page, styled with the variables and classes of `page.css`.
    fn html(&self) -> Markup;

    /// Whether it stands above the findings in the terminal. On the page, findings come first.
    fn leads(&self) -> bool {
        true
    }
}

#[derive(clap::Args, Default)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// Print the report as JSON
    #[arg(long)]
    pub json: bool,

    /// Also write the report as one self-contained web page
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,

    /// Count this cause's findings as harmless (repeatable)
    #[arg(long, value_name = "CAUSE", value_delimiter = ',')]
    pub ignore: Vec<Cause>,

    /// Show harmless findings and all evidence too
    #[arg(long)]
    pub all: bool,

    /// Replace addresses, MACs and host names with stand-ins, also in a saved recording
    #[arg(long)]
    pub redact: bool,

    #[arg(skip)]
    redactor: Box<RefCell<Redactor>>,
}

impl OutputArgs {
    /// Call before long work, so that a bad `--html` path does not waste it.
    pub fn check(&self) -> Result<()> {
        self.html.as_deref().map_or(Ok(()), files::check_writable)
    }

    /// Lets `--redact` know host names that the report itself may only mention in passing.
    pub fn learn_names(&self, recordings: &[Recording]) {
        recordings.iter().for_each(|recording| self.redactor.borrow_mut().learn_hosts(recording));
    }

    /// Saves a recording, with the same stand-ins as the report if it is redacted.
    pub fn save(&self, path: &Path, recording: &Recording) -> Result<()> {
        match self.redact {
            true => files::save_recording(path, &self.redactor.borrow_mut().copy(recording)?),
            false => files::save_recording(path, recording),
        }
    }

    /// For output that a command lays out itself: `show` gets both as `--redact` leaves them.
    pub fn disclose<T>(
        &self,
        report: &Report,
        section: &dyn Section,
        show: impl FnOnce(&Report, &dyn Section) -> T,
    ) -> Result<T> {
        if !self.redact {
            return Ok(show(report, section));
        }
        let report = self.redactor.borrow_mut().copy(report)?;
        Ok(show(&report, &Redacted { section, redactor: &self.redactor }))
    }

    pub fn emit(&self, mut report: Report, sections: &[&dyn Section]) -> Result<Status> {
        report.ignore(&self.ignore);
        let redacted: Vec<_> = sections
            .iter()
            .map(|&section| Redacted { section, redactor: &self.redactor })
            .collect();
        let mut sections = sections.to_vec();
        if self.redact {
            report = self.redactor.borrow_mut().copy(&report)?;
            sections = redacted.iter().map(|section| section as &dyn Section).collect();
        }
        if self.json {
            print_json(&report_json(&report, &sections)?)?;
        } else {
            print(&render::report::text(&report, &sections, self.all))?;
        }
        if let Some(path) = &self.html {
            let page = html::report_page(&report, &sections).into_string();
            files::write_whole(path, |out| Ok(out.write_all(page.as_bytes())?))?;
        }
        Ok(Status::of(&report))
    }
}

/// What `--json` prints.
pub fn report_json(report: &Report, sections: &[&dyn Section]) -> Result<Value> {
    let mut json = serde_json::to_value(report)?;
    for (key, value) in sections.iter().flat_map(|section| section.json()) {
        json[key] = value;
    }
    Ok(json)
}

/// Writes to standard output, with colour only on a terminal. A closed pipe is no error.
pub fn print(text: &str) -> Result<()> {
    let mut out = anstream::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<()> {
    print(&(serde_json::to_string_pretty(value)? + "\n"))
}

/// Progress. A terminal that is gone must not stop the work halfway.
pub fn note(text: &str) {
    let _ = writeln!(std::io::stderr(), "{}", printable(text));
}

pub fn warn(message: &str) {
    let _ = writeln!(anstream::stderr(), "{RISK}warning:{RISK:#} {}", printable(message));
}

pub fn complain(error: &anyhow::Error) {
    let message = format!("{error:#}");
    let lines: Vec<_> = message.lines().map(printable).collect();
    let _ = writeln!(anstream::stderr(), "{LOSS}error:{LOSS:#} {}", lines.join("\n       "));
}
