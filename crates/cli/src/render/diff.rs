//! What `diff` shows above the later input's findings.

use std::collections::BTreeMap;

use dropsleuth_core::diff::{Diff, Trend};
use dropsleuth_core::text::{list, number, share};
use maud::{Markup, html};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::html::table;
use super::terminal::{Align, BOLD, DIM, Terminal};
use crate::output::Section;

const CHANGES_SHOWN: usize = 25;
const LOSS_COLUMNS: &[(&str, Align)] = &[
    ("Loss", Align::Left),
    ("Cause", Align::Left),
    ("Place", Align::Left),
    ("Before", Align::Right),
    ("After", Align::Right),
];
const CHANGE_COLUMNS: &[(&str, Align)] = &[
    ("Changed", Align::Left),
    ("Before", Align::Left),
    ("After", Align::Left),
    ("Bears on", Align::Left),
];
const CELL_COLUMNS: &[(&str, Align)] = &[
    ("Path", Align::Left),
    ("Traffic", Align::Left),
    ("Lost before", Align::Right),
    ("Lost after", Align::Right),
];

/// One direction between two peers of a mesh.
#[derive(Clone, Deserialize, Serialize)]
pub struct Cell {
    from: String,
    to: String,
    class: String,
    sent: u64,
    lost: u64,
}

impl Cell {
    fn rate(&self) -> f64 {
        self.lost as f64 / self.sent.max(1) as f64
    }

    /// Whether the two rates are more than three standard errors apart.
    fn differs_from(&self, other: &Cell) -> bool {
        let [own, others] = [self, other].map(|cell| cell.sent as f64);
        let pooled = (self.lost as f64 + other.lost as f64) / (own + others);
        (self.rate() - other.rate()).abs()
            > 3.0 * (pooled * (1.0 - pooled) * (1.0 / own + 1.0 / others)).sqrt()
    }
}

pub struct Comparison {
    diff: Diff,
    cells: Vec<[Cell; 2]>,
}

impl Comparison {
    pub fn new(diff: Diff, before: &[Cell], after: &[Cell]) -> Self {
        let key = |cell: &Cell| (cell.from.clone(), cell.to.clone(), cell.class.clone());
        let before: BTreeMap<_, _> = before.iter().map(|cell| (key(cell), cell)).collect();
        let pairs = after
            .iter()
            .filter_map(|cell| Some([(*before.get(&key(cell))?).clone(), cell.clone()]));
        Self { diff, cells: pairs.filter(|[before, after]| before.differs_from(after)).collect() }
    }

    fn loss_rows(&self) -> Vec<Vec<String>> {
        let packets = |packets: Option<u64>| packets.map_or("some".to_owned(), number);
        let word = |trend: Trend| format!("{trend:?}").to_lowercase();
        let rows = self.diff.losses.iter();
        rows.map(|loss| {
            vec![
                word(loss.trend),
                loss.cause.to_string(),
                list(&loss.places, 2),
                packets(loss.before),
                packets(loss.after),
            ]
        })
        .collect()
    }

    fn change_rows(&self) -> Vec<Vec<String>> {
        let rows = self.diff.changes.iter().map(|ranked| {
            let change = &ranked.change;
            let name = [change.netns.as_deref(), change.device.as_deref(), Some(&change.setting)];
            let name = name.into_iter().flatten().collect::<Vec<_>>().join(" ");
            vec![name, change.before.clone(), change.after.clone(), list(&ranked.bears_on, 2)]
        });
        rows.collect()
    }

    fn cell_rows(&self) -> Vec<Vec<String>> {
        let rows = self.cells.iter().map(|[before, after]| {
            vec![
                format!("{} > {}", after.from, after.to),
                after.class.clone(),
                share(before.lost, before.sent),
                share(after.lost, after.sent),
            ]
        });
        rows.collect()
    }
}

impl Section for Comparison {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let cells: Vec<Value> = self
            .cells
            .iter()
            .map(|[before, after]| json!({"before": before, "after": after}))
            .collect();
        vec![
            ("losses", json!(self.diff.losses)),
            ("changes", json!(self.diff.changes)),
            ("changed_cells", cells.into()),
        ]
    }

    fn text(&self, out: &mut Terminal) {
        let tables = [
            (LOSS_COLUMNS, self.loss_rows(), "Neither input shows loss."),
            (CELL_COLUMNS, self.cell_rows(), ""),
            (CHANGE_COLUMNS, self.change_rows(), "No setting that both inputs hold has changed."),
        ];
        for (columns, rows, if_none) in tables {
            match rows.len() {
                0 if if_none.is_empty() => {}
                0 => out.line(&[(DIM, if_none)]),
                all => {
                    out.table(columns, rows.into_iter().take(CHANGES_SHOWN));
                    if all > CHANGES_SHOWN {
                        out.line(&[(DIM, &format!("and {} more (--json)", all - CHANGES_SHOWN))]);
                    }
                }
            }
            out.gap();
        }
        out.line(&[(BOLD, "The later input")]);
    }

    fn html(&self) -> Markup {
        html! {
            h2 { "Before and after" }
            (table(LOSS_COLUMNS, self.loss_rows()))
            (table(CELL_COLUMNS, self.cell_rows()))
            (table(CHANGE_COLUMNS, self.change_rows()))
        }
    }
}
