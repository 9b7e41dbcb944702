//! What `diff` shows above the later input's findings.

use std::collections::BTreeMap;

use dropsleuth_core::diff::{Diff, Trend};
use dropsleuth_core::text::{list, number, share};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::document::Align::Left;
use super::document::Tone::Dim;
use super::document::{Document, Section, Table};

const ROWS_SHOWN: usize = 25;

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

    fn losses(&self) -> Table {
        let packets = |packets: Option<u64>| packets.map_or("some".to_owned(), number);
        let word = |trend: Trend| format!("{trend:?}").to_lowercase();
        let rows = self.diff.losses.iter().map(|loss| {
            let (cause, places) = (loss.cause.to_string(), list(&loss.places, 2));
            vec![word(loss.trend), cause, places, packets(loss.before), packets(loss.after)]
        });
        Table::of_numbers(&["Loss", "Cause", "Place", "Before", "After"], 3, rows)
    }

    fn changes(&self) -> Table {
        let rows = self.diff.changes.iter().map(|ranked| {
            let change = &ranked.change;
            let name = [change.netns.as_deref(), change.device.as_deref(), Some(&change.setting)];
            let name = name.into_iter().flatten().collect::<Vec<_>>().join(" ");
            vec![name, change.before.clone(), change.after.clone(), list(&ranked.bears_on, 2)]
        });
        Table::new(&["Changed", "Before", "After", "Bears on"].map(|title| (title, Left)), rows)
    }

    fn cells(&self) -> Table {
        let rows = self.cells.iter().map(|[before, after]| {
            vec![
                format!("{} > {}", after.from, after.to),
                after.class.clone(),
                share(before.lost, before.sent),
                share(after.lost, after.sent),
            ]
        });
        Table::of_numbers(&["Path", "Traffic", "Lost before", "Lost after"], 2, rows)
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

    fn show(&self, doc: &mut Document) {
        doc.caption("Before and after");
        let tables = [
            (self.losses(), Some("Neither input shows loss.")),
            (self.cells(), None),
            (self.changes(), Some("No setting that both inputs hold has changed.")),
        ];
        for (table, if_none) in tables {
            match if_none.filter(|_| table.rows.is_empty()) {
                Some(text) => doc.line(&[(Dim, text)]),
                None => doc.first_rows(table, ROWS_SHOWN, "--json"),
            }
            doc.gap();
        }
        if !doc.is_page() {
            doc.heading("The later input");
        }
    }
}
