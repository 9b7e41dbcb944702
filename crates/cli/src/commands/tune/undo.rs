//! `dropsleuth tune undo`.

use anyhow::Result;
use dropsleuth_linux::apply::{Outcome, Store, Undone};
use serde_json::{Value, json};

use crate::changing::{CommonArgs, put_back};
use crate::interrupt;
use crate::output::Status;
use crate::render::document::Tone::Plain;
use crate::render::document::{Document, Section};

/// Put back all that `tune apply` changed since boot, or that a killed `bisect` left
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo dropsleuth tune undo")]
pub struct Args {
    /// Undo only the latest `tune apply`
    #[arg(long)]
    last: bool,
}

pub fn run(args: Args, common: &CommonArgs) -> Result<Status> {
    let open = || Store::open(&common.state_dir);
    let journals = Store::exists(&common.state_dir).then(|| open()?.journals()).transpose()?;
    let newest_first = journals.into_iter().flatten().rev();
    let journals: Vec<_> = newest_first.take(if args.last { 1 } else { usize::MAX }).collect();
    let mut undone = Vec::new();
    if !journals.is_empty() {
        // The lock is not held during the question, where it would hold a timer up.
        common.ask("Put these back?", |doc| {
            for entry in journals.iter().flat_map(|(_, journal)| journal.entries.iter().rev()) {
                doc.line(&[(Plain, &format!("{}: back to {}", entry.setting, entry.old))]);
            }
        })?;
        interrupt::catch();
        let store = open()?;
        for (id, _) in journals {
            undone.extend(put_back(&store, id)?);
        }
    }
    common.emit("Undone", &Report(undone))
}

struct Report(Vec<Undone>);

impl Report {
    fn lines(&self) -> Vec<String> {
        let line = |Undone { entry, outcome }: &Undone| match outcome {
            Outcome::Restored(found) if *found == entry.new || entry.new == entry.old => {
                Some(format!("{}: {found} -> {}", entry.setting, entry.old))
            }
            Outcome::Restored(found) => Some(format!(
                "{}: {found} (planned: {}) -> {}",
                entry.setting, entry.new, entry.old
            )),
            Outcome::Gone(why) | Outcome::Failed(why) => Some(format!("{}: {why}", entry.setting)),
            Outcome::Unchanged => None,
        };
        let closing = if self.0.is_empty() {
            "There is nothing to undo."
        } else {
            "Everything is as it was."
        };
        self.0.iter().filter_map(line).chain([closing.to_owned()]).collect()
    }
}

impl Section for Report {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let entry = |Undone { entry, outcome }: &Undone| {
            let mut json = json!(entry);
            json["outcome"] = json!(match outcome {
                Outcome::Restored(_) => "restored",
                Outcome::Unchanged => "unchanged",
                Outcome::Gone(_) => "gone",
                Outcome::Failed(_) => "failed",
            });
            json
        };
        vec![("undone", self.0.iter().map(entry).collect())]
    }

    fn show(&self, doc: &mut Document) {
        self.lines().iter().for_each(|line| doc.line(&[(Plain, line)]));
    }
}
