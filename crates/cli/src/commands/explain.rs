//! `dropsleuth explain`.

use anyhow::Result;
use dropsleuth_core::report::Cause;
use serde_json::json;

use crate::output::{Status, print, print_json};
use crate::render::document::Align::Left;
use crate::render::document::Tone::{Bold, Dim, Plain};
use crate::render::document::{Document, Table};
use crate::render::terminal;

/// Tell what a cause means, how it shows and what helps
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  dropsleuth explain tap-queue-full")]
pub struct Args {
    /// The cause; without it, all are listed
    cause: Option<Cause>,

    /// Print the documentation as JSON
    #[arg(long)]
    json: bool,

    /// Print the documentation as Markdown
    #[arg(long, conflicts_with = "json")]
    markdown: bool,
}

pub fn run(args: Args) -> Result<Status> {
    let causes = &args.cause.map_or_else(|| Cause::all().collect(), |cause| vec![cause]);
    if args.json {
        let entry = |&cause: &Cause| json!({"cause": cause, "title": cause.title(), "documentation": cause.documentation()});
        print_json(&json!({"causes": causes.iter().map(entry).collect::<Vec<_>>()}))?;
    } else if args.markdown {
        print(&markdown(causes))?;
    } else {
        print(&terminal::text(|doc| match args.cause {
            Some(cause) => describe(doc, cause),
            None => list(doc),
        }))?;
    }
    Ok(Status::Done)
}

fn paragraphs(cause: Cause) -> impl Iterator<Item = &'static str> {
    cause.documentation().into_iter().flat_map(|text| text.split("\n\n"))
}

fn list(doc: &mut Document) {
    let rows = Cause::all().map(|cause| vec![cause.name().into(), cause.title().into()]);
    doc.table(Table::new(&[("Cause", Left), ("Meaning", Left)], rows));
    doc.gap();
    doc.line(&[(Dim, "`dropsleuth explain CAUSE` tells how it shows and what helps.")]);
}

fn describe(doc: &mut Document, cause: Cause) {
    doc.line(&[(Bold, cause.name()), (Plain, ": "), (Plain, cause.title())]);
    for paragraph in paragraphs(cause) {
        doc.gap();
        doc.fact((Plain, "  "), paragraph);
    }
}

fn markdown(causes: &[Cause]) -> String {
    let mut text = "# Causes\n\nThis page is the output of `dropsleuth explain --markdown`; its text lives with each rule.\n".to_owned();
    let wrapping = textwrap::Options::new(100).word_splitter(textwrap::WordSplitter::NoHyphenation);
    for &cause in causes {
        text += &format!("\n## {cause}\n\n*{}*\n", cause.title());
        text.extend(
            paragraphs(cause)
                .map(|paragraph| format!("\n{}\n", textwrap::fill(paragraph, &wrapping))),
        );
    }
    text
}
