//! `dropsleuth tune`.

mod apply;
mod export;
mod from_report;
mod plan;
mod show;
mod timer;
mod undo;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use dropsleuth_core::plan::Plan;
use dropsleuth_core::report::Cause;
use dropsleuth_core::text::list;

use crate::changing::CommonArgs;
use crate::output::Status;

const LARGEST_PLAN_MIB: u64 = 16;

/// Plan a fix, apply it, prove that it worked, and take it back
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  \
    sudo dropsleuth tune plan --out plan.json\n  \
    sudo dropsleuth tune apply plan.json --verify -- ./load-test.sh\n  \
    sudo dropsleuth tune undo")]
pub struct Args {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    Plan(plan::Args),
    Apply(apply::Args),
    /// Keep what was applied with --revert-after
    #[command(after_help = "Examples:\n  sudo dropsleuth tune confirm")]
    Confirm,
    Undo(undo::Args),
    Export(export::Args),
    #[command(hide = true)]
    Timer(timer::Args),
}

pub fn run(Args { action, common }: Args) -> Result<Status> {
    common.check()?;
    match action {
        Action::Plan(args) => plan::run(args, &common),
        Action::Apply(args) => apply::run(args, &common),
        Action::Confirm => timer::confirm(&common),
        Action::Undo(args) => undo::run(args, &common),
        Action::Export(args) => export::run(args, &common),
        Action::Timer(args) => timer::run(args, &common),
    }
}

/// A plan, or a part of it.
#[derive(clap::Args)]
struct PlanArgs {
    /// A file written by `tune plan`
    #[arg(value_name = "PLAN")]
    path: PathBuf,

    /// Take only the steps for this cause (repeatable)
    #[arg(long, value_name = "CAUSE", value_delimiter = ',')]
    only: Vec<Cause>,
}

impl PlanArgs {
    fn load(&self) -> Result<Plan> {
        let path = self.path.display();
        let mut plan = read(&self.path).with_context(|| format!("cannot use the plan {path}"))?;
        let causes = plan.causes();
        plan.keep_only(&self.only);
        ensure!(
            !plan.steps.is_empty() || causes.is_empty(),
            "{path} has no step for {}; it has steps for {}",
            list(&self.only, 9),
            list(causes, 9)
        );
        Ok(plan)
    }
}

fn read(path: &Path) -> Result<Plan> {
    Ok(Plan::read(&dropsleuth_input::read_text(path, LARGEST_PLAN_MIB)?)?)
}
