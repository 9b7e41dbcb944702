//! A column for each capture point and a rung for each packet.

use dropsleuth_packets::summary::{Capture, Fate, Rung, Seen};
use maud::{Markup, html};

const WIDTH: usize = 940;
const LEFT: usize = 290;
const RIGHT: usize = 90;
const TOP: usize = 44;
const PITCH: usize = 22;

pub fn draw(captures: &[Capture], rungs: &[Rung]) -> Markup {
    let step = (WIDTH - LEFT - RIGHT) / captures.len().saturating_sub(1).max(1);
    let height = TOP + rungs.len() * PITCH;
    html! {
        svg viewBox={ "0 0 " (WIDTH) " " (height) } role="img" aria-label="Ladder diagram" {
            @for (point, capture) in captures.iter().enumerate() {
                @let x = LEFT + point * step;
                text x=(x) y="14" text-anchor="middle" style="fill:var(--text);font-weight:600" { (capture.name) }
                line x1=(x) x2=(x) y1="22" y2=(height) stroke="var(--line)" stroke-width="2" {}
            }
            @for (row, rung) in rungs.iter().enumerate() {
                g transform={ "translate(0 " (TOP + row * PITCH) ")" } { (draw_rung(rung, step)) }
            }
        }
        p.muted {
            span style="color:var(--accent)" { "\u{25cf}" } " seen \u{2003}"
            span style="color:var(--risk)" { "\u{25a0}" } " merged into one frame \u{2003}"
            span style="color:var(--loss)" { "\u{25cf}" } " wrong checksum \u{2003}"
            span style="color:var(--loss)" { "\u{2715}" } " lost"
        }
    }
}

fn draw_rung(rung: &Rung, step: usize) -> Markup {
    let x = |point: usize| LEFT + point * step;
    let mut stops: Vec<(usize, Seen)> = rung
        .frames
        .iter()
        .enumerate()
        .filter_map(|(point, seen)| Some((x(point), (*seen)?)))
        .collect();
    if !rung.forward {
        stops.reverse();
    }
    let onward =
        |from: usize, by: usize| if rung.forward { from + by } else { from.saturating_sub(by) };
    let plain = if rung.forward { "var(--accent)" } else { "var(--muted)" };
    let colour = |seen: &Seen| match seen {
        Seen { bad_checksum: true, .. } => "var(--loss)",
        Seen { merged: true, .. } => "var(--risk)",
        _ => plain,
    };
    let failed = matches!(rung.fate, Fate::Lost | Fate::Corrupted);
    html! {
        text x="92" y="4" text-anchor="end" { (format!("{:.3} ms", rung.seconds * 1e3)) }
        text x="104" y="4" style=[failed.then_some("fill:var(--loss)")] { (rung.label) }
        @for pair in stops.windows(2) {
            @let (from, to, stroke) = (pair[0].0, pair[1].0, colour(&pair[1].1));
            @let (tip, tail) = (onward(from, from.abs_diff(to) - 5), onward(from, from.abs_diff(to).saturating_sub(13)));
            line x1=(from) x2=(to) stroke=(stroke) {}
            path d={ "M" (tip) " 0L" (tail) " -3V3z" } fill=(stroke) {}
        }
        @for (x, seen) in &stops {
            @if seen.merged {
                rect x=(x - 5) y="-11" width="10" height="22" fill=(colour(seen)) {}
            } @else {
                circle cx=(x) r="3.5" fill=(colour(seen)) {}
            }
            text x=(x + 8) y="-4" style="font-size:10px" { (seen.frame) }
        }
        @if let (Fate::Lost, Some((from, _))) = (rung.fate, stops.last()) {
            @let end = onward(*from, step / 2);
            line x1=(from) x2=(end) stroke="var(--loss)" stroke-dasharray="4 3" {}
            path d={ "M" (end) " 0m-5 -5l10 10m0 -10l-10 10" } stroke="var(--loss)" stroke-width="2" {
                title { "lost" }
            }
        }
    }
}
