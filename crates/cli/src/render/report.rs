//! The report as terminal text.

use anstyle::Style;
use dropsleuth_core::report::{Advice, Finding, Report, Severity};
use dropsleuth_core::text::number;

use super::terminal::{BOLD, COMMAND, DIM, GOOD, LOSS, PLAIN, RISK, Span, Terminal};
use super::wording;
use crate::output::Section;

const INDENT: &str = "      ";
const EVIDENCE_SHOWN: usize = 4;
/// Past this many, findings take one line each.
const FINDINGS_IN_FULL: usize = 8;

pub fn text(report: &Report, sections: &[&dyn Section], all: bool) -> String {
    let mut out = Terminal::new();
    let print_sections = |out: &mut Terminal, leading: bool| {
        for section in sections.iter().filter(|section| section.leads() == leading) {
            section.text(out);
            out.gap();
        }
    };
    if let Some(coverage) = &report.coverage {
        out.paragraph((PLAIN, ""), (DIM, &wording::coverage(coverage)));
        out.gap();
    }
    print_sections(&mut out, true);
    // Harmless findings are the answer when there is nothing worse and they were asked about.
    let watched = report.coverage.as_ref().is_some_and(|coverage| coverage.seconds.is_some());
    let show_harmless = all || !(watched || report.has_loss());
    let shown = |finding: &&Finding| show_harmless || finding.severity != Severity::Harmless;
    for (index, finding) in report.findings.iter().filter(shown).enumerate() {
        if all || index < FINDINGS_IN_FULL {
            in_full(&mut out, finding, all);
        } else {
            in_brief(&mut out, finding);
        }
    }
    out.gap();
    closing(&mut out, report, all, show_harmless);
    out.gap();
    print_sections(&mut out, false);
    out.finish()
}

fn badge(severity: Severity) -> (Style, &'static str) {
    match severity {
        Severity::Loss => (LOSS, "LOSS  "),
        Severity::Risk => (RISK, "RISK  "),
        Severity::Harmless => (GOOD, "OK    "),
    }
}

fn heading(out: &mut Terminal, finding: &Finding, right: &str) {
    let amount = wording::amount(finding).map(|amount| amount + "  ").unwrap_or_default();
    out.spread(
        &[badge(finding.severity), (BOLD, &amount), (BOLD, finding.cause.title())],
        (DIM, right),
    );
}

fn in_brief(out: &mut Terminal, finding: &Finding) {
    let parts = [wording::spot(&finding.place), wording::whereabouts(&finding.place)];
    let place: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
    heading(out, finding, &place.join(", "));
}

fn in_full(out: &mut Terminal, finding: &Finding, all: bool) {
    heading(out, finding, &format!("{}, {}", finding.cause, finding.confidence.name()));
    way(out, finding);
    out.gap();
    out.paragraph((PLAIN, INDENT), (PLAIN, &finding.summary));
    out.gap();
    let most = if all { usize::MAX } else { EVIDENCE_SHOWN };
    for (index, evidence) in finding.evidence.iter().take(most).enumerate() {
        let text = format!("{} ({})", evidence.text, evidence.origin);
        out.paragraph((DIM, &label("Seen", index)), (PLAIN, &text));
    }
    if let Some(more @ 1..) = finding.evidence.len().checked_sub(most) {
        out.line(&[(PLAIN, &label("", 1)), (DIM, &format!("and {more} more (--all)"))]);
    }
    advise(out, (GOOD, "Fix"), &finding.remedies);
    advise(out, (BOLD, "Next"), &finding.next_steps);
    for (index, note) in finding.notes.iter().enumerate() {
        out.paragraph((DIM, &label("Note", index)), (PLAIN, note));
    }
    out.gap();
}

fn way(out: &mut Terminal, finding: &Finding) {
    let stages: Vec<(Style, String)> = match finding.path.as_slice() {
        [] => vec![(PLAIN, wording::spot(&finding.place))],
        path => path
            .iter()
            .map(|stage| match stage.losing {
                true => (badge(finding.severity).0, format!("[{}]", stage.name)),
                false => (PLAIN, stage.name.clone()),
            })
            .collect(),
    };
    let mut spans: Vec<Span> = Vec::new();
    for (style, name) in &stages {
        spans.extend([
            if spans.is_empty() { (PLAIN, INDENT) } else { (DIM, " > ") },
            (*style, name),
        ]);
    }
    let whereabouts = wording::whereabouts(&finding.place);
    if !stages[0].1.is_empty() || !whereabouts.is_empty() {
        out.spread(&spans, (DIM, &whereabouts));
    }
}

/// The label of a list's first item, and blanks for the rest.
fn label(word: &str, index: usize) -> String {
    format!("{INDENT}{:6}", if index == 0 { word } else { "" })
}

fn advise(out: &mut Terminal, (style, word): Span, advice: &[Advice]) {
    for (index, advice) in advice.iter().enumerate() {
        out.paragraph((style, &label(word, index)), (PLAIN, &advice.text));
        if let Some(command) = &advice.command {
            out.line(&[(PLAIN, &label("", 1)), (PLAIN, "  "), (COMMAND, command)]);
        }
    }
}

fn closing(out: &mut Terminal, report: &Report, all: bool, harmless_shown: bool) {
    if !report.has_loss() {
        let style = if report.inconclusive.is_some() { RISK } else { GOOD };
        out.paragraph((PLAIN, ""), (style, wording::without_loss(report)));
    } else if let Some(line) = wording::bottom_line(report) {
        out.line(&[(BOLD, &line)]);
    }
    if let Some(background) = wording::background(report).filter(|_| !harmless_shown) {
        out.paragraph((PLAIN, ""), (DIM, &format!("{background} (--all).")));
    }
    for (index, item) in
        report.accounting.iter().filter(|_| all).flat_map(|sum| &sum.set_aside).enumerate()
    {
        let label = if index == 0 { "Set aside    " } else { "             " };
        out.paragraph((DIM, label), (DIM, &format!("{} {}", number(item.packets), item.what)));
    }
    for note in &report.notes {
        out.paragraph((DIM, "Note         "), (PLAIN, note));
    }
    for (index, gap) in report.unchecked.iter().enumerate() {
        let label = if index == 0 { "Not checked  " } else { "             " };
        out.paragraph((RISK, label), (PLAIN, &format!("{}: needs {}", gap.what, gap.needs)));
    }
}
