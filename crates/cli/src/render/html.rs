//! The report as one self-contained web page.

use dropsleuth_core::report::{Advice, Finding, Report, Severity};
use dropsleuth_core::text::{count, number};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::terminal::Align;
use super::wording;
use crate::output::Section;
use crate::redaction;

/// The page may run no script and load nothing, whatever text ends up in it.
const POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:";

/// The frame that every page shares.
pub fn page(title: &str, subtitle: &str, body: Markup) -> Markup {
    let (title, subtitle) = (redaction::text(title), redaction::text(subtitle));
    let body = redaction::markup(body);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                link rel="icon" href="data:,";
                title { "dropsleuth: " (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { main {
                header { p.brand { "dropsleuth" } h1 { (title) } p.muted { (subtitle) } }
                (body)
            } }
        }
    }
}

pub fn report_page(report: &Report, sections: &[&dyn Section]) -> Markup {
    report_page_after(html! {}, report, sections)
}

/// With `lead` above the findings.
pub fn report_page_after(lead: Markup, report: &Report, sections: &[&dyn Section]) -> Markup {
    let subtitle = report.coverage.as_ref().map(wording::coverage).unwrap_or_default();
    let body = html! {
        (lead)
        @for finding in report.findings.iter().filter(|finding| finding.severity != Severity::Harmless) {
            (card(finding))
        }
        @for section in sections { section { (section.html()) } }
        (closing(report))
    };
    page(&headline(report), &subtitle, body)
}

/// The same table that [`super::terminal::Terminal::table`] prints; nothing if it has no rows.
pub fn table(columns: &[(&str, Align)], rows: Vec<Vec<String>>) -> Markup {
    html! {
        @if !rows.is_empty() {
            table {
                tr { @for (title, align) in columns { th.num[*align == Align::Right] { (title) } } }
                @for row in rows {
                    tr { @for (cell, (_, align)) in row.iter().zip(columns) { td.num[*align == Align::Right] { (cell) } } }
                }
            }
        }
    }
}

fn headline(report: &Report) -> String {
    let Some(worst) = report.losses().next() else {
        return wording::without_loss(report).to_owned();
    };
    let lost = report.losses().filter_map(|finding| finding.packets).fold(0, u64::saturating_add);
    let amount = if lost > 0 { count(lost, "packet") } else { "Packets".to_owned() };
    match report.losses().count() - 1 {
        0 => format!("{amount} lost: {}", worst.cause.title()),
        others => format!("{amount} lost: {}, and {others} more", worst.cause.title()),
    }
}

fn card(finding: &Finding) -> Markup {
    let whereabouts = wording::whereabouts(&finding.place);
    html! {
        article.finding.(finding.severity.name()) {
            h2 {
                span.badge { (finding.severity.name()) }
                @if let Some(amount) = wording::amount(finding) { (amount) ": " }
                (finding.cause.title())
            }
            p.muted { code { (finding.cause) } ", " (finding.confidence.name()) @if !whereabouts.is_empty() { ", " (whereabouts) } }
            @if finding.path.is_empty() {
                p { (wording::spot(&finding.place)) }
            } @else {
                ol.path { @for stage in &finding.path { li.losing[stage.losing] { span { (stage.name) } } } }
            }
            p { (finding.summary) }
            dl {
                @if !finding.evidence.is_empty() { dt { "Seen" } }
                @for evidence in &finding.evidence {
                    dd { (evidence.text) " " span.muted { "(" (evidence.origin) ")" } }
                }
                (advice("Fix", &finding.remedies))
                (advice("Next", &finding.next_steps))
                @if !finding.notes.is_empty() { dt { "Note" } }
                @for note in &finding.notes { dd { (note) } }
            }
        }
    }
}

fn advice(label: &str, advice: &[Advice]) -> Markup {
    html! {
        @if !advice.is_empty() { dt { (label) } }
        @for item in advice {
            dd { (item.text) @if let Some(command) = &item.command { pre { (command) } } }
        }
    }
}

fn closing(report: &Report) -> Markup {
    let set_aside = report.accounting.as_ref().map_or(&[][..], |accounting| &accounting.set_aside);
    html! {
        @if let Some(line) = wording::bottom_line(report) { p { strong { (line) } } }
        @for note in &report.notes { p.muted { (note) } }
        @if !report.unchecked.is_empty() {
            h2 { "Not checked" }
            ul { @for gap in &report.unchecked { li { (gap.what) ": needs " (gap.needs) } } }
        }
        @if let Some(background) = wording::background(report) {
            details open[!report.has_loss()] {
                summary { (background) }
                @for finding in wording::harmless(report) { (card(finding)) }
            }
        }
        @if !set_aside.is_empty() {
            details {
                summary { "Drops of healthy traffic, set aside" }
                ul { @for item in set_aside { li { (number(item.packets)) " " (item.what) } } }
            }
        }
    }
}
