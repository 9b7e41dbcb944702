//! The command line as a whole: its commands by task, and one layout for every help page.

use std::path::PathBuf;

use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

use crate::commands::Command;
use crate::{files, redaction};

/// Every command that help shows is in one of these.
pub const TASKS: &[(&str, &[&str], &str)] = &[
    ("Look at this host", &["diagnose", "trace", "top", "conntrack"], "sudo dropsleuth diagnose"),
    ("Read what you were sent", &["analyze", "diff", "pcap"], "dropsleuth analyze ticket.txt"),
    ("Test a path", &["probe", "capture"], "dropsleuth probe rr 10.0.0.2:7007"),
    ("Keep watch", &["agent", "history", "fleet"], "sudo dropsleuth history --since 12h"),
    ("Fix it", &["tune", "bisect"], "sudo dropsleuth tune plan --out plan.json"),
    ("Learn", &["explain", "lab", "completions"], "sudo dropsleuth lab run tap-queue-full"),
];

/// Tells where packets were lost, why, exactly how many, and what to change
#[derive(Parser)]
#[command(name = "dropsleuth", version, max_term_width = 100)]
#[command(after_help = "`dropsleuth COMMAND --help` gives a command's options and examples.\n\
    Exit status: 0 no loss found, 1 loss found, 2 the job could not be done.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// Ends the process after help or a mistake.
pub fn parse() -> Command {
    let mut definition = definition();
    let matches = definition.get_matches_mut();
    guard_outputs(&matches);
    match Cli::from_arg_matches(&matches) {
        Ok(cli) => cli.command,
        Err(error) => error.format(&mut definition).exit(),
    }
}

/// Done here for all commands, so that none can forget it.
fn guard_outputs(mut matches: &ArgMatches) {
    // The last subcommand also holds the global arguments of those above it.
    while let Some((_, inner)) = matches.subcommand() {
        matches = inner;
    }
    let paths = matches.ids().filter_map(|id| matches.try_get_many::<PathBuf>(id.as_str()).ok()?);
    files::remember_named(paths.flatten().cloned().collect());
    if matches.try_get_one::<bool>("redact").is_ok_and(|flag| flag == Some(&true)) {
        redaction::turn_on();
    }
}

pub fn definition() -> clap::Command {
    let top = compact(Cli::command());
    let (heading, name) = (top.get_styles().get_header(), top.get_styles().get_literal());
    let mut tasks = String::new();
    for (task, names, example) in TASKS {
        tasks += &format!("\n{heading}{task}:{heading:#}\n");
        for command in names.iter().filter_map(|name| top.find_subcommand(name)) {
            let about = command.get_about().unwrap_or_default();
            tasks += &format!("  {name}{:<11}{name:#}  {about}\n", command.get_name());
        }
        tasks += &format!("  {:<11}  $ {example}\n", "");
    }
    let options = format!("\n{heading}Options:{heading:#}\n{{options}}{{after-help}}");
    top.help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n{tasks}{options}"))
}

/// clap would spread out the options of a command that has a longer description. This puts the
/// description below them instead.
fn compact(mut command: clap::Command) -> clap::Command {
    let whole = command.get_long_about().map(ToString::to_string).unwrap_or_default();
    if let Some((_, details)) = whole.split_once("\n\n") {
        let after = format!("{details}\n\n{}", command.get_after_help().unwrap_or_default());
        command = command.long_about(None).after_help(after);
    }
    command.mut_subcommands(compact)
}

/// `command` and all that help shows below it, once it is built.
pub fn with_descendants(command: &clap::Command) -> Vec<&clap::Command> {
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    [command].into_iter().chain(shown.flat_map(with_descendants)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_a_task_an_example_and_help_for_each_argument() {
        let mut top = definition();
        top.build();
        for command in &with_descendants(&top)[1..] {
            let name = command.get_bin_name().unwrap();
            let first = name.split(' ').nth(1).unwrap();
            assert!(TASKS.iter().any(|(_, names, _)| names.contains(&first)), "{name} has no task");
            let after = command.get_after_help().unwrap_or_default().to_string();
            let examples = after.split_once("Examples:\n  ").map_or("", |(_, examples)| examples);
            assert!(examples.contains(name), "{name} has no example");
            assert!(command.get_arguments().all(|it| it.get_help().is_some()), "{name}");
        }
    }
}
