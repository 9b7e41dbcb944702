//! `dropsleuth completions` and the hidden `dropsleuth manual`: help in other forms.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::output::{Status, print};
use crate::{files, help};

/// Print a script that completes commands and options in your shell
#[derive(clap::Args)]
#[command(after_help = "The .deb installs these already.\n\n\
    Examples:\n  source <(dropsleuth completions bash)")]
pub struct CompletionArgs {
    /// The shell that will read it
    shell: Shell,
}

/// Print docs/commands.md, or write the man pages
#[derive(clap::Args)]
#[command(hide = true)]
pub struct Args {
    /// Write the man pages into this folder
    #[arg(long, value_name = "DIR")]
    man: Option<PathBuf>,
}

pub fn complete(args: CompletionArgs) -> Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut super::definition(), "dropsleuth", &mut script);
    print(&String::from_utf8(script)?)?;
    Ok(Status::Done)
}

pub fn run(args: Args) -> Result<Status> {
    let mut top = super::definition().disable_help_subcommand(true).term_width(100);
    top.build();
    match &args.man {
        Some(folder) => {
            help::with_descendants(&top).into_iter().try_for_each(|it| write_page(it, folder))?
        }
        None => print(&markdown(&top))?,
    }
    Ok(Status::Done)
}

fn markdown(top: &clap::Command) -> String {
    let block = |command: &clap::Command| {
        let text = command.clone().render_help().to_string();
        let lines: Vec<_> = text.lines().map(str::trim_end).collect();
        format!("\n```text\n{}\n```\n", lines.join("\n"))
    };
    let mut page = "# Commands\n\nThis page is each command's `--help`, as `dropsleuth manual` \
        prints it. The package has it as man pages.\n"
        .to_owned();
    page += &block(top);
    let names = help::TASKS.iter().flat_map(|(_, names, _)| *names);
    for command in names.filter_map(|it| top.find_subcommand(it)).flat_map(help::with_descendants) {
        let name = command.get_bin_name().unwrap_or_default().trim_start_matches("dropsleuth ");
        let level = if name.contains(' ') { "###" } else { "##" };
        page += &format!("\n{level} {name}\n{}", block(command));
    }
    page
}

fn write_page(command: &clap::Command, folder: &Path) -> Result<()> {
    let man = Man::new(command.clone().after_help(None))
        .source(concat!("dropsleuth ", env!("CARGO_PKG_VERSION")))
        .manual("dropsleuth manual");
    let text = command.get_after_help().unwrap_or_default().to_string();
    let (notes, examples) = text.split_once("Examples:\n").unwrap_or((&text, ""));
    let mut rest = Roff::new();
    if !notes.trim().is_empty() {
        rest.control("SH", ["NOTES"]).text([roman(notes.trim())]);
    }
    if !examples.is_empty() {
        // Unfilled, or the commands would run into each other.
        rest.control("SH", ["EXAMPLES"]).control("nf", []);
        for line in examples.lines() {
            rest.text([roman(line.strip_prefix("  ").unwrap_or(line))]);
        }
        rest.control("fi", []);
    }
    files::write_whole(&folder.join(man.get_filename()), files::Kind::ManualPage, |out| {
        man.render(out)?;
        Ok(rest.to_writer(out)?)
    })
}
