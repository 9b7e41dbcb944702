//! The pattern in a grid of losses over NIC and tap queue counts.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Cell {
    pub nic_queues: u32,
    /// Unset when only the NIC was swept.
    pub tap_queues: Option<u32>,
    pub lost: u64,
    pub command_failed: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub command_hung: bool,
}

impl Cell {
    pub fn is_bad(&self) -> bool {
        self.lost > 0 || self.command_failed
    }

    /// Whether it is neither good nor bad. A failure is a sign only if the command can pass.
    pub fn proves_nothing(&self, all: &[Cell]) -> bool {
        let can_pass = || all.iter().any(|cell| !cell.command_failed && !cell.command_hung);
        self.lost == 0 && (self.command_hung || self.command_failed && !can_pass())
    }
}

type Rule = (String, Box<dyn Fn(u32, u32) -> bool>);

fn rule(text: impl Into<String>, is_safe: impl Fn(u32, u32) -> bool + 'static) -> Rule {
    (text.into(), Box::new(is_safe))
}

/// Simplest first.
fn rules(cells: &[Cell]) -> Vec<Rule> {
    let mut rules = Vec::new();
    for &Cell { nic_queues: count, .. } in cells {
        rules.push(rule(format!("the NIC's queue count is at most {count}"), move |n, _| {
            n <= count
        }));
        rules.push(rule(format!("the NIC's queue count is at least {count}"), move |n, _| {
            n >= count
        }));
    }
    for count in cells.iter().filter_map(|cell| cell.tap_queues) {
        rules.push(rule(format!("the tap's queue count is at most {count}"), move |_, t| {
            t <= count
        }));
        rules.push(rule(format!("the tap's queue count is at least {count}"), move |_, t| {
            t >= count
        }));
    }
    if cells.iter().any(|cell| cell.tap_queues.is_some()) {
        rules.extend([
            rule("both have the same number of queues", |nic, tap| nic == tap),
            rule("the tap's queue count is a multiple of the NIC's", |n, t| t.is_multiple_of(n)),
            rule("the NIC's queue count is a multiple of the tap's", |n, t| n.is_multiple_of(t)),
            rule("one queue count is a multiple of the other", |nic, tap| {
                tap.is_multiple_of(nic) || nic.is_multiple_of(tap)
            }),
            rule("the tap has at least as many queues as the NIC", |nic, tap| tap >= nic),
            rule("the NIC has at least as many queues as the tap", |nic, tap| nic >= tap),
        ]);
    }
    rules
}

/// One sentence. A race can spare a run by chance, so a rule may leave a few clean cells
/// unexplained, but it never calls a cell safe that lost a packet.
pub fn pattern(cells: &[Cell]) -> String {
    let (unproven, proven): (Vec<&Cell>, Vec<_>) =
        cells.iter().partition(|it| it.proves_nothing(cells));
    let bad = proven.iter().filter(|cell| cell.is_bad()).count();
    let (subject, trouble) = match proven.iter().filter(|cell| cell.lost > 0).count() {
        losing if losing == bad => ("Loss", "loss"),
        0 => ("Failure", "failure"),
        _ => ("Loss or failure", "loss or failure"),
    };
    if proven.is_empty() {
        return "Nothing was checked: the command failed or hung at every queue count.".to_owned();
    } else if !unproven.is_empty() {
        let (unproven, all) = (unproven.len(), cells.len());
        return format!(
            "Cannot tell: the command failed or hung at {unproven} of {all} counts, which proves \
             nothing. {subject} at {bad} of the other {}.",
            proven.len()
        );
    } else if bad == 0 {
        return "No loss at any queue count.".to_owned();
    } else if bad == cells.len() {
        return format!("{subject} at every queue count.");
    }
    let fits = rules(cells).into_iter().filter_map(|(text, is_safe)| {
        let is_safe = |cell: &&Cell| is_safe(cell.nic_queues, cell.tap_queues.unwrap_or(1));
        let (safe, rest): (Vec<&Cell>, Vec<&Cell>) = cells.iter().partition(is_safe);
        let spared = rest.iter().filter(|cell| !cell.is_bad()).count();
        let holds = !safe.is_empty() && !safe.iter().any(|cell| cell.is_bad());
        (holds && spared * 4 <= rest.len() && spared < safe.len()).then_some((spared, text))
    });
    match fits.min_by_key(|(spared, _)| *spared) {
        Some((0, text)) => format!("No {trouble} when {text}; {trouble} at all other counts."),
        Some((spared, text)) => {
            format!(
                "No {trouble} when {text}; {trouble} at {bad} of the {} other counts.",
                bad + spared
            )
        }
        None => format!("{subject} at {bad} of {} counts, in no simple pattern.", cells.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(loses: impl Fn(u32, u32) -> bool) -> String {
        let counts = (1..=6).flat_map(|nic| (1..=6).map(move |tap| (nic, tap)));
        let cell = |(nic, tap)| Cell {
            nic_queues: nic,
            tap_queues: Some(tap),
            lost: loses(nic, tap).into(),
            command_failed: false,
            command_hung: false,
        };
        pattern(&counts.map(cell).collect::<Vec<_>>())
    }

    #[test]
    fn states_the_rule_that_fits() {
        let multiple = "No loss when the tap's queue count is a multiple of the NIC's; loss at";
        assert_eq!(of(|nic, tap| tap % nic != 0), format!("{multiple} all other counts."));
        assert_eq!(
            of(|nic, tap| tap % nic != 0 && (nic, tap) != (5, 3)),
            format!("{multiple} 21 of the 22 other counts.")
        );
        assert!(of(|nic, tap| tap % nic != 0 && nic % tap != 0).contains("multiple of the other"));
        assert!(of(|_, tap| tap < 4).contains("the tap's queue count is at least 4"));
    }

    #[test]
    fn a_run_that_proves_nothing_is_neither_good_nor_bad() {
        let [passed, lost, failed, hung] =
            [(0, false, false), (9, true, false), (0, true, false), (0, false, true)];
        let of = |runs: [(u64, bool, bool); 2]| {
            let cell = |((lost, command_failed, command_hung), nic_queues)| Cell {
                nic_queues,
                tap_queues: None,
                lost,
                command_failed,
                command_hung,
            };
            pattern(&runs.into_iter().zip(1..).map(cell).collect::<Vec<_>>())
        };
        for runs in [[failed, failed], [hung, hung], [failed, hung]] {
            assert!(of(runs).starts_with("Nothing was checked"), "{}", of(runs));
        }
        assert!(of([passed, hung]).starts_with("Cannot tell"));
        assert!(of([lost, failed]).ends_with("Loss at 1 of the other 1."));
        assert!(of([passed, failed]).ends_with("at most 1; failure at all other counts."));
        assert_eq!(of([lost, lost]), "Loss at every queue count.");
    }

    #[test]
    fn makes_up_none() {
        assert_eq!(of(|_, _| false), "No loss at any queue count.");
        assert_eq!(of(|_, _| true), "Loss at every queue count.");
        assert!(of(|nic, tap| (nic + tap) % 2 == 0).contains("no simple pattern"));
    }
}
