//! Sequence numbers against time.

use std::fmt::Write;

use dropsleuth_core::text::number;
use dropsleuth_packets::summary::{Mark, MarkKind};
use maud::{Markup, html};

const LEFT: f64 = 90.0;
const WIDTH: f64 = 810.0;
const BOTTOM: f64 = 310.0;
const HEIGHT: f64 = 295.0;
const TICKS: u32 = 4;

/// In the order of drawing, with the colour and the dot's size.
const KINDS: [(MarkKind, &str, &str, u32); 4] = [
    (MarkKind::Ack, "acknowledged", "var(--good)", 3),
    (MarkKind::Sent, "sent", "var(--accent)", 4),
    (MarkKind::Resent, "sent again", "var(--risk)", 6),
    (MarkKind::Failed, "lost or corrupted", "var(--loss)", 7),
];

pub fn draw(marks: &[Mark]) -> Markup {
    let seconds = marks.iter().map(|mark| mark.seconds).fold(1e-6, f64::max);
    let low = marks.iter().map(|mark| mark.offset).min().unwrap_or(0);
    let bytes = marks.iter().map(|mark| mark.offset - low).max().unwrap_or(0).max(1) as f64;
    let dots = |kind: MarkKind| {
        let mut path = String::new();
        for mark in marks.iter().filter(|mark| mark.kind == kind) {
            let x = LEFT + WIDTH * mark.seconds / seconds;
            let _ = write!(
                path,
                "M{x:.1} {:.1}h0",
                BOTTOM - HEIGHT * (mark.offset - low) as f64 / bytes
            );
        }
        path
    };
    let shown = || KINDS.iter().filter(|(kind, ..)| marks.iter().any(|mark| mark.kind == *kind));
    html! {
        svg viewBox="0 0 940 335" role="img" aria-label="Sequence plot" {
            @for part in (0..=TICKS).map(|tick| f64::from(tick) / f64::from(TICKS)) {
                @let y = BOTTOM - HEIGHT * part;
                line x1=(LEFT) x2=(LEFT + WIDTH) y1=(y) y2=(y) stroke="var(--line)" {}
                text x=(LEFT - 8.0) y=(y + 4.0) text-anchor="end" { (number((bytes * part) as u64)) " B" }
                text x=(LEFT + WIDTH * part) y="330" text-anchor="middle" { (super::duration(seconds * part)) }
            }
            @for (kind, _, colour, size) in shown() {
                path d=(dots(*kind)) stroke=(colour) stroke-width=(size) stroke-linecap="round" {}
            }
        }
        p.muted {
            @for (_, name, colour, _) in shown() {
                span style={ "color:" (colour) } { "\u{25cf}" } " " (name) " \u{2003}"
            }
        }
    }
}
