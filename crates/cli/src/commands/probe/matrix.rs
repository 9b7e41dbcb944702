//! The loss matrices of `probe mesh`: senders in rows, receivers in columns.

use std::collections::HashMap;

use dropsleuth_core::text::{count, number};
use dropsleuth_probe::mesh::{Cell, Mesh};
use dropsleuth_probe::wire::Class;
use maud::{Markup, html};
use serde_json::{Value, json};

use super::measurement::ruled_out;
use crate::redaction::presentable;
use crate::render::document::Tone::{Dim, Loss, Plain, Risk};
use crate::render::document::{Document, Section};

/// Up to this many peers get figures; more get one mark for each cell.
const MOST_WITH_FIGURES: usize = 10;
const MOST_IN_TERMINAL: usize = 80;
const NAME_WIDTH: usize = 16;
const COLUMN_WIDTH: usize = 8;
const SERIOUS: f64 = 0.01;

pub struct Matrix<'a> {
    mesh: &'a Mesh,
    cells: HashMap<(Class, usize, usize), &'a Cell>,
}

fn rate(cell: &Cell) -> f64 {
    cell.lost as f64 / cell.sent.max(1) as f64
}

fn figure(cell: Option<&Cell>) -> String {
    match cell.map(rate) {
        None => "-".to_owned(),
        Some(0.0) => "0".to_owned(),
        Some(..0.001) => "<0.1%".to_owned(),
        Some(rate) => format!("{:.1}%", rate * 100.0),
    }
}

fn mark(cell: Option<&Cell>) -> &'static str {
    match cell.map(rate) {
        None => " ",
        Some(0.0) => ".",
        Some(..SERIOUS) => "o",
        Some(_) => "#",
    }
}

/// Keeps the end of a long name, where names differ.
fn shorten(name: &str, width: usize) -> String {
    let name = presentable(name);
    match name.chars().count().checked_sub(width) {
        Some(excess @ 1..) => "…".chars().chain(name.chars().skip(excess + 1)).collect(),
        _ => name,
    }
}

impl<'a> Matrix<'a> {
    pub fn new(mesh: &'a Mesh) -> Self {
        Self {
            mesh,
            cells: mesh.cells.iter().map(|cell| ((cell.class, cell.from, cell.to), cell)).collect(),
        }
    }

    fn row(&self, class: Class, from: usize) -> impl Iterator<Item = Option<&Cell>> {
        (0..self.mesh.peers.len()).map(move |to| self.cells.get(&(class, from, to)).copied())
    }

    fn title(&self) -> String {
        format!("Mesh of {}", count(self.mesh.peers.len() as u64, "peer"))
    }

    /// The class's totals in words, and whether any of it was lost.
    fn heading(&self, class: Class) -> (String, bool) {
        let cells = self.mesh.cells.iter().filter(|cell| cell.class == class);
        let (sent, lost) =
            cells.fold((0, 0), |(sent, lost), cell| (sent + cell.sent, lost + cell.lost));
        (format!("{} of {} {} lost", number(lost), number(sent), class.title()), lost > 0)
    }

    fn ruled_out(&self) -> Option<String> {
        Some(
            ruled_out(self.mesh.loss_rate_ruled_out()?)
                + " That holds for each pair and size of packet.",
        )
    }

    fn draw(&self, doc: &mut Document, class: Class) {
        let peers = &self.mesh.peers;
        let has_figures = peers.len() <= MOST_WITH_FIGURES;
        let width =
            peers.iter().map(|peer| peer.name.chars().count()).fold(9, usize::max).min(NAME_WIDTH);
        let names = peers
            .iter()
            .map(|peer| format!("{:>COLUMN_WIDTH$}", shorten(&peer.name, COLUMN_WIDTH - 1)));
        let columns = match has_figures {
            true => names.collect(),
            false => "in the order of the rows; . none lost, o under 1%, # more".to_owned(),
        };
        doc.redacted_line(vec![(Dim, format!("  {:width$} {columns}", "from \\ to"))]);
        for (from, peer) in peers.iter().enumerate() {
            let draw = |cell: Option<&Cell>| {
                let style = match mark(cell) {
                    "#" => Loss,
                    "o" => Risk,
                    _ => Dim,
                };
                (
                    style,
                    if has_figures {
                        format!("{:>COLUMN_WIDTH$}", figure(cell))
                    } else {
                        mark(cell).to_owned()
                    },
                )
            };
            let name = (Plain, format!("  {:width$} ", shorten(&peer.name, width)));
            doc.redacted_line([name].into_iter().chain(self.row(class, from).map(draw)).collect());
        }
    }

    /// One loss in ten thousand is faint, and one in ten is nearly full strength.
    fn strength(cell: &Cell) -> f64 {
        ((rate(cell).log10() + 4.5) / 4.5 * 100.0).clamp(12.0, 100.0).round()
    }

    fn tooltip(&self, cell: &Cell) -> String {
        let (from, to) = (&self.mesh.peers[cell.from].name, &self.mesh.peers[cell.to].name);
        format!("{from} to {to}: {} of {} lost", number(cell.lost), number(cell.sent))
    }

    fn table(&self, class: Class) -> Markup {
        let tint = |cell: &Cell| {
            format!(
                "background:color-mix(in srgb,var(--loss) {}%,transparent)",
                Self::strength(cell) / 2.0
            )
        };
        html! { table {
            tr { th.muted { "from \\ to" } @for peer in &self.mesh.peers { th.num { (peer.name) } } }
            @for (from, peer) in self.mesh.peers.iter().enumerate() { tr {
                th { (peer.name) @if peer.site != peer.name { " " span.muted { (peer.site) } } }
                @for cell in self.row(class, from) {
                    @let lossy = cell.filter(|cell| cell.lost > 0);
                    td.num.muted[lossy.is_none()] style=[lossy.map(tint)] title=[cell.map(|cell| self.tooltip(cell))] { (figure(cell)) }
                }
            } }
        } }
    }

    fn heat_map(&self, class: Class) -> Markup {
        let side = self.mesh.peers.len();
        html! {
            svg viewBox=(format!("0 0 {side} {side}")) width="640" role="img" aria-label="Loss matrix" {
                rect width=(side) height=(side) fill="var(--bg)" {}
                @for cell in self.mesh.cells.iter().filter(|cell| cell.class == class && cell.lost > 0) {
                    rect x=(cell.to) y=(cell.from) width="1" height="1" fill="var(--loss)" opacity=(Self::strength(cell) / 100.0) {
                        title { (self.tooltip(cell)) }
                    }
                }
            }
            p.muted { "Senders in rows and receivers in columns, in the order of the list. Point at a cell for its figures." }
        }
    }
}

impl Section for Matrix<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let Mesh { peers, cells, unreachable, .. } = self.mesh;
        let cell = |cell: &Cell| {
            let (from, to) = (&peers[cell.from].name, &peers[cell.to].name);
            json!({"from": from, "to": to, "class": cell.class, "sent": cell.sent, "lost": cell.lost})
        };
        vec![
            ("peers", json!(peers)),
            ("unreachable", json!(unreachable)),
            ("cells", cells.iter().map(cell).collect()),
        ]
    }

    fn show(&self, doc: &mut Document) {
        doc.heading(&self.title());
        let fits = doc.is_page() || self.mesh.peers.len() <= MOST_IN_TERMINAL;
        for class in Class::ALL {
            let (heading, has_loss) = self.heading(class);
            doc.line(&[(Plain, &heading)]);
            if doc.is_page() && self.mesh.peers.len() <= 2 * MOST_WITH_FIGURES {
                doc.figure(|| self.table(class));
            } else if has_loss && doc.is_page() {
                doc.figure(|| self.heat_map(class));
            } else if has_loss && fits {
                self.draw(doc, class);
                doc.gap();
            }
        }
        if !fits {
            doc.line(&[(Dim, "The matrix is too wide for a terminal; --html draws it.")]);
        }
        self.ruled_out().inspect(|text| doc.paragraph(Plain, text));
    }
}
