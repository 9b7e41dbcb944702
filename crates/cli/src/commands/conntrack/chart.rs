//! A table's occupancy over time, in blocks for the terminal and as a drawing for the page.

use dropsleuth_conntrack::Nanos;
use dropsleuth_conntrack::sim::Outcome;
use dropsleuth_core::text::number;
use maud::{Markup, html};

use super::values::readable;

const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
const SAMPLES_PER_BLOCK: usize = 2;
const WIDTH: f64 = 280.0;
const PLOT_TOP: f64 = 38.0;
const PLOT_HEIGHT: f64 = 90.0;

/// Only a full table gets the full block.
pub fn sparkline(outcome: &Outcome, top: u64) -> String {
    let block = |samples: &[(Nanos, u64)]| {
        let entries = samples.iter().map(|(_, entries)| *entries).max().unwrap_or(0);
        BLOCKS[if entries >= top { 8 } else { (entries * 7).div_ceil(top) as usize }]
    };
    outcome.occupancy.chunks(SAMPLES_PER_BLOCK).map(block).collect()
}

pub fn drawing(title: &str, outcome: &Outcome, top: u64) -> Markup {
    let end = outcome.occupancy.last().map_or(0, |(time, _)| *time);
    let x = |time: Nanos| time as f64 / end.max(1) as f64 * WIDTH;
    let bottom = PLOT_TOP + PLOT_HEIGHT;
    let points = outcome.occupancy.iter().map(|&(time, entries)| {
        format!("{:.1},{:.1} ", x(time), bottom - entries as f64 / top as f64 * PLOT_HEIGHT)
    });
    let points: String = points.collect();
    html! {
        svg width=(WIDTH + 20.0) height=(bottom + 30.0) role="img" aria-label={ "Entries over time: " (title) } {
            text y="14" style="fill:var(--text);font-weight:600;font-size:14px" { (title) }
            text y=(PLOT_TOP - 5.0) { (number(top)) " entries" }
            polygon points={ "0," (bottom) " " (points) (WIDTH) "," (bottom) } fill="var(--accent)" opacity=".2" {}
            rect y=(PLOT_TOP) width=(WIDTH) height=(PLOT_HEIGHT) fill="none" stroke="var(--line)" {}
            polyline points=(points) fill="none" stroke="var(--accent)" stroke-width="2" {}
            @if let Some(first) = outcome.first_refusal {
                line x1=(x(first)) x2=(x(first)) y1=(PLOT_TOP) y2=(bottom) stroke="var(--loss)" stroke-width="2" {}
                text x=(WIDTH) y=(PLOT_TOP - 5.0) text-anchor="end" style="fill:var(--loss)" { "first refusal at " (readable(first)) }
            }
            text y=(bottom + 15.0) { "0 s" }
            text x=(WIDTH) y=(bottom + 15.0) text-anchor="end" { (readable(end)) }
        }
    }
}
