//! The pattern in a grid of losses over NIC and tap queue counts.

use serde::Serialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Cell {
    pub nic_queues: u32,
    /// Unset when only the NIC was swept.
    pub tap_queues: Option<u32>,
    pub lost: u64,
    pub command_failed: bool,
}

impl Cell {
    pub fn is_bad(&self) -> bool {
        self.lost > 0 || self.command_failed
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
    let bad = cells.iter().filter(|cell| cell.is_bad()).count();
    if bad == 0 {
        return "No loss at any queue count.".to_owned();
    } else if bad == cells.len() {
        return "Loss at every queue count.".to_owned();
    }
    let fits = rules(cells).into_iter().filter_map(|(text, is_safe)| {
        let is_safe = |cell: &&Cell| is_safe(cell.nic_queues, cell.tap_queues.unwrap_or(1));
        let (safe, rest): (Vec<&Cell>, Vec<&Cell>) = cells.iter().partition(is_safe);
        let spared = rest.iter().filter(|cell| !cell.is_bad()).count();
        let holds = !safe.is_empty() && !safe.iter().any(|cell| cell.is_bad());
        (holds && spared * 4 <= rest.len() && spared < safe.len()).then_some((spared, text))
    });
    match fits.min_by_key(|(spared, _)| *spared) {
        Some((0, text)) => format!("No loss when {text}; loss at all other counts."),
        Some((spared, text)) => {
            format!("No loss when {text}; loss at {bad} of the {} other counts.", bad + spared)
        }
        None => format!("Loss at {bad} of {} counts, in no simple pattern.", cells.len()),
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
    fn makes_up_none() {
        assert_eq!(of(|_, _| false), "No loss at any queue count.");
        assert_eq!(of(|_, _| true), "Loss at every queue count.");
        assert!(of(|nic, tap| (nic + tap) % 2 == 0).contains("no simple pattern"));
    }
}
