//! Steps as text, JSON and HTML.

use dropsleuth_core::plan::{Manual, Plan, Proof, Step};
use dropsleuth_core::text::{count, number};
use maud::{Markup, html};
use serde_json::{Value, json};

use crate::output::Section;
use crate::render::terminal::{BOLD, COMMAND, DIM, GOOD, LOSS, PLAIN, RISK, Terminal};

pub struct Steps<'a> {
    pub plan: &'a Plan,
    /// Whether they are in force now; unset before they were tried.
    pub applied: Option<bool>,
    pub proof: Option<Proof>,
    pub closing: String,
}

impl<'a> Steps<'a> {
    pub fn planned(plan: &'a Plan, closing: String) -> Self {
        Self { plan, applied: None, proof: None, closing }
    }

    /// Neighbouring steps with one reason are told together.
    fn groups(&self) -> impl Iterator<Item = &[Step]> {
        self.plan.steps.chunk_by(|one, next| (one.cause, &one.why) == (next.cause, &next.why))
    }
}

fn costs(steps: &[Step]) -> Vec<&str> {
    let mut costs: Vec<&str> = steps.iter().map(|step| step.cost.as_str()).collect();
    costs.dedup();
    costs
}

fn measurement(Proof { before, after }: &Proof) -> String {
    format!(
        "Lost {} before the change, {} after.",
        count(before.lost, "packet"),
        number(after.lost)
    )
}

impl Section for Steps<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let mut keys = vec![("steps", json!(self.plan.steps)), ("manual", json!(self.plan.manual))];
        keys.extend(self.applied.map(|applied| ("applied", json!(applied))));
        keys.extend(self.proof.map(|proof| ("verify", json!(proof))));
        keys
    }

    fn text(&self, out: &mut Terminal) {
        for steps in self.groups() {
            out.gap();
            let disturbs = steps.iter().any(|step| step.disturbs_traffic);
            let effect =
                if disturbs { (RISK, "disturbs traffic") } else { (DIM, "traffic goes on") };
            out.spread(&[(BOLD, steps[0].cause.name())], effect);
            out.paragraph((PLAIN, "  "), (PLAIN, &steps[0].why));
            for Step { setting, old, new, .. } in steps {
                let change = format!("{setting}: {old} -> ");
                out.line(&[(DIM, "  Set   "), (PLAIN, &change), (BOLD, &new.to_string())]);
            }
            costs(steps)
                .into_iter()
                .for_each(|cost| out.paragraph((DIM, "  Cost  "), (PLAIN, cost)));
        }
        if !self.plan.manual.is_empty() {
            out.gap();
            out.line(&[(BOLD, "Left to you"), (DIM, " (never applied)")]);
        }
        for Manual { cause, text, command } in &self.plan.manual {
            out.paragraph((PLAIN, "  - "), (PLAIN, &format!("{cause}: {text}")));
            command.iter().for_each(|command| out.line(&[(PLAIN, "      "), (COMMAND, command)]));
        }
        out.gap();
        if let Some(proof) = &self.proof {
            out.line(&[(
                if self.applied == Some(true) { GOOD } else { LOSS },
                &measurement(proof),
            )]);
        }
        out.line(&[(PLAIN, &self.closing)]);
    }

    fn html(&self) -> Markup {
        html! {
            @if let Some(proof) = &self.proof { h2 { (measurement(proof)) } }
            p { (self.closing) }
            @for steps in self.groups() {
                @let disturbs = steps.iter().any(|step| step.disturbs_traffic);
                article.finding.risk[disturbs].harmless[!disturbs] {
                    h2 { @if disturbs { span.badge { "disturbs traffic" } } (steps[0].cause.title()) }
                    p { (steps[0].why) }
                    table {
                        tr { th { "Setting" } th { "Old" } th { "New" } }
                        @for step in steps { tr { td { (step.setting) } td { (step.old) } td { (step.new) } } }
                    }
                    @for cost in costs(steps) { p.muted { "Cost: " (cost) } }
                }
            }
            @if !self.plan.manual.is_empty() { h2 { "Left to you" } }
            @for manual in &self.plan.manual {
                p { code { (manual.cause) } " " (manual.text) }
                @if let Some(command) = &manual.command { pre { (command) } }
            }
        }
    }
}
