//! A past window: its timeline, incidents and changes.

use dropsleuth_agent::history::{History, Window};
use dropsleuth_agent::incidents::Incident;
use dropsleuth_agent::time::{self, SECOND};
use dropsleuth_core::report::Cause;
use dropsleuth_core::text::number;
use maud::{Markup, html};
use serde_json::{Value, json};

use super::chart::Chart;
use super::html;
use super::terminal::{Align, BOLD, DIM, PLAIN, Terminal};
use crate::output::Section;

const SHOWN: usize = 8;
const SPARK_WIDTH: usize = 40;
const WINDOWS: [&str; 6] = ["5m", "15m", "1h", "6h", "24h", "7d"];

pub struct Past<'a> {
    pub history: &'a History,
    pub all: bool,
}

fn when(unix_s: f64) -> String {
    time::readable(time::from_seconds(unix_s))
}

fn length(incident: &Incident) -> String {
    let span = time::span(incident.end_us().saturating_sub(incident.start_us()) + SECOND);
    if incident.ongoing { format!("{span}, open") } else { span }
}

/// A small bar chart of at most `width` characters, blank where nothing is on record.
pub fn spark(values: &[u64], window: &Window, width: usize) -> String {
    const BARS: [char; 9] = ['·', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let width = width.min(values.len());
    let edge = |index: usize| index * values.len() / width;
    let sum = |index| values[edge(index)..edge(index + 1)].iter().map(|&n| n as f64).sum::<f64>();
    let most = (0..width).map(sum).fold(1.0, f64::max);
    let time = |index| {
        let unix_s = window.first_step_unix_s + edge(index) as f64 * window.step_s;
        unix_s.max(window.since_unix_s).min(window.until_unix_s)
    };
    let is_gap = |index| {
        window.gaps_unix_s.iter().any(|gap| gap.0 <= time(index) && time(index + 1) <= gap.1)
    };
    let bar = |index| match (sum(index) / most * 8.0).ceil() as usize {
        0 if is_gap(index) => ' ',
        height => BARS[height],
    };
    (0..width).map(bar).collect()
}

impl Past<'_> {
    fn title(&self) -> String {
        let window = &self.history.window;
        format!("{} to {} UTC", when(window.since_unix_s), when(window.until_unix_s))
    }

    fn chart(&self) -> Chart {
        let window = &self.history.window;
        let mut by_cause: Vec<(Cause, Vec<u64>)> = Vec::new();
        for series in &self.history.series {
            match by_cause.iter_mut().find(|(cause, _)| *cause == series.site.cause) {
                Some((_, sums)) => sums
                    .iter_mut()
                    .zip(&series.packets)
                    .for_each(|(sum, packets)| *sum = sum.saturating_add(*packets)),
                None => by_cause.push((series.site.cause, series.packets.clone())),
            }
        }
        let changes = self.history.changes.iter().take(SHOWN * 4);
        Chart {
            start_unix_s: window.first_step_unix_s,
            step_s: window.step_s,
            steps: window.steps,
            series: by_cause.into_iter().map(|(cause, sums)| (cause.to_string(), sums)).collect(),
            gaps: window.gaps_unix_s.clone(),
            marks: changes.map(|change| (change.time_unix_s, change.what.to_string())).collect(),
        }
    }

    fn events(&self) -> Markup {
        let History { incidents, changes, .. } = self.history;
        html! {
            @if !incidents.is_empty() {
                h2 { "Incidents" }
                table {
                    tr { th { "Start (UTC)" } th { "Length" } th { "Kind" } th { "What" } }
                    @for incident in incidents { tr {
                        td.time { (when(incident.start_unix_s)) }
                        td.time { (length(incident)) }
                        td.time { (incident.kind.name()) }
                        td { (incident.summary()) }
                    } }
                }
            }
            @if !changes.is_empty() {
                h2 { "Changes" }
                table {
                    tr { th { "Noticed (UTC)" } th { "What" } }
                    @for change in changes { tr { td.time { (when(change.time_unix_s)) } td { (change.what) } } }
                }
            }
        }
    }

    fn timeline(&self) -> Markup {
        html! { h2 { "Timeline" } p.muted { (self.title()) } (self.chart().html()) }
    }
}

impl Section for Past<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        let History { window, series, incidents, changes, .. } = self.history;
        vec![
            ("window", json!(window)),
            ("series", json!(series)),
            ("incidents", json!(incidents)),
            ("changes", json!(changes)),
        ]
    }

    fn text(&self, out: &mut Terminal) {
        let History { series, incidents, changes, .. } = self.history;
        let most = if self.all { usize::MAX } else { SHOWN };
        let rest = |out: &mut Terminal, length: usize| {
            if length > most {
                out.line(&[(DIM, &format!("and {} more (--all)", length - most))]);
            }
            out.gap();
        };
        if series.is_empty() {
            out.line(&[(BOLD, &self.title())]);
        } else {
            let title = self.title();
            let columns = [
                (&title[..], Align::Left),
                ("Lost", Align::Right),
                ("Cause and place", Align::Left),
            ];
            let rows = series.iter().take(most);
            out.table(
                &columns,
                rows.map(|it| {
                    vec![
                        spark(&it.packets, &self.history.window, SPARK_WIDTH),
                        number(it.total()),
                        it.site.to_string(),
                    ]
                }),
            );
        }
        rest(out, series.len());
        for (index, incident) in incidents.iter().take(most).enumerate() {
            let text = format!(
                "{} for {}: {}",
                when(incident.start_unix_s),
                length(incident),
                incident.summary()
            );
            out.paragraph(
                (BOLD, if index == 0 { "Incident  " } else { "          " }),
                (PLAIN, &text),
            );
        }
        rest(out, incidents.len());
        for (index, change) in changes.iter().take(most).enumerate() {
            let text = format!("{}: {}", when(change.time_unix_s), change.what);
            out.paragraph(
                (BOLD, if index == 0 { "Changed   " } else { "          " }),
                (PLAIN, &text),
            );
        }
        rest(out, changes.len());
    }

    fn html(&self) -> Markup {
        html! { (self.timeline()) (self.events()) }
    }
}

/// A window without its timeline, for a page that shows that elsewhere.
struct Events<'a>(Past<'a>);

impl Section for Events<'_> {
    fn json(&self) -> Vec<(&'static str, Value)> {
        self.0.json()
    }

    fn text(&self, out: &mut Terminal) {
        self.0.text(out);
    }

    fn html(&self) -> Markup {
        self.0.events()
    }
}

/// The agent's own page: the timeline comes first, with links to other windows.
pub fn live_page(history: &History) -> String {
    let past = Past { history, all: true };
    let span = history.window.until_unix_s - history.window.since_unix_s;
    let is_shown = |window: &str| {
        humantime::parse_duration(window).is_ok_and(|it| (it.as_secs_f64() - span).abs() < 1.0)
    };
    let lead = html! {
        nav {
            @for window in WINDOWS {
                a href={ "?since=" (window) } aria-current=[is_shown(window).then_some("page")] { (window) }
            }
            a href="metrics" { "metrics" }
            a href={ "api/v1/report?since=" (span.round()) "s" } { "JSON" }
        }
        section { (past.timeline()) }
    };
    html::report_page_after(lead, &history.report, &[&Events(past)]).into_string()
}
