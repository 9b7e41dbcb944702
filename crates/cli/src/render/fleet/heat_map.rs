//! The fleet's heat map of hosts by time.

use dropsleuth_agent::fleet::{Fleet, Host, Status};
use dropsleuth_agent::time::{self, DAY, HOUR};
use dropsleuth_core::text::{count, number};
use maud::{Markup, PreEscaped, html};

use super::{causes, lost, remarks};

const MOST_ROWS: usize = 100;
/// Healthy hosts fill the map up to this many rows.
const LEAST_ROWS: usize = 20;
const SHADES: u32 = 5;

pub fn draw(fleet: &Fleet) -> Markup {
    let (hosts, window) = (&fleet.hosts, fleet.window);
    let troubled = hosts.iter().filter(|host| host.status != Status::Healthy).count();
    let has_row = |host: &&Host| host.timeline.is_some() || host.reason.is_some();
    let rows: Vec<_> =
        hosts.iter().filter(has_row).take(troubled.clamp(LEAST_ROWS, MOST_ROWS)).collect();
    let cells = rows.iter().flat_map(|host| host.timeline.iter().flatten().flatten());
    let peak = cells.copied().max().unwrap_or(0);
    let start = |step: usize| window.first_step() + window.step() * step as u64;
    let steps = window.steps();
    let label = |at: u64| match window.until - window.since {
        DAY.. => time::readable(at)[5..16].to_owned(),
        HOUR.. => time::readable(at)[11..16].to_owned(),
        _ => time::readable(at)[11..].to_owned(),
    };
    html! {
        style { (PreEscaped(include_str!("heat.css"))) }
        table.heat {
            tr {
                th { "Host" } th.num { "Lost" }
                th.when { div.axis { @for step in [0, steps / 2, steps] { span { (label(start(step))) } } } }
                th { "Cause" }
            }
            @for host in &rows {
                tr.(status(host)) {
                    th { (host.host) } td.num { (lost(host)) }
                    td.when { div.cells { @for step in 0..steps {
                        @let cell = host.timeline.as_ref().and_then(|cells| cells[step]);
                        @let tip = cell.filter(|&lost| lost > 0).map(|lost| {
                            format!("{} from {} UTC", count(lost, "packet"), time::readable(start(step)))
                        });
                        i class=(shade(cell, peak)) title=[tip] {}
                    } } }
                    td { (causes(host)) " " span.muted { (remarks(host)) } }
                }
            }
        }
        ul.legend.heat {
            li { i.gap {} "not on record" }
            li { i.h0 {} "no loss" }
            @if peak > 0 {
                li {
                    @for shade in 1..=SHADES { i class={ "h" (shade) } {} }
                    "up to " (count(peak, "packet")) " in " (time::span(window.step())) ", on a logarithmic scale"
                }
            }
        }
        @if rows.len() < hosts.len() {
            p.muted { "The first " (rows.len()) " of " (number(hosts.len() as u64)) " hosts; --json lists all." }
        }
    }
}

fn status(host: &Host) -> &'static str {
    match host.status {
        Status::Loss => "losing",
        Status::Missing => "missing",
        Status::Healthy => "healthy",
    }
}

fn shade(cell: Option<u64>, peak: u64) -> String {
    let Some(lost) = cell else { return "gap".into() };
    let share = (lost as f64).ln_1p() / (peak.max(1) as f64).ln_1p();
    format!("h{}", (share * f64::from(SHADES)).ceil())
}
