//! Pieces of findings that several rules share.

use crate::causes::prelude::*;
use crate::model::{ETHERTYPE_IPV6, LogLine, Process};
use crate::setting::{Fix, Knob, Sysctl};
use crate::view::Change;

/// The most that a sysctl of the kernel's type `int` takes.
pub const LARGEST_SETTING: u64 = i32::MAX as u64;

/// The remedy of raising a host-wide sysctl to what `larger` makes of its present value, with the
/// cost of that.
pub fn raise(
    view: &View,
    spot: Spot,
    finding: &mut Finding,
    setting: &str,
    larger: impl FnOnce(u64) -> (u64, String),
) {
    let Some(now) = view.sysctl_number(spot, setting) else {
        finding.remedy(format!("Raise {setting}, which is host-wide."), None);
        return ask_for_settings(view, view.nowhere(), finding, setting);
    };
    let (to, cost) = larger(now);
    let to = to.min(LARGEST_SETTING);
    if to > now {
        let text = format!("Raise {setting} from {} to {}. {cost}", number(now), number(to));
        set_on_host(finding, text, &[(setting, Value::Number(to))]);
    }
}

/// Stands in for a command: a value chosen without the present one may change nothing, or lower it.
pub fn ask_for_settings(view: &View, spot: Spot, finding: &mut Finding, names: &str) {
    finding.next_step(
        "Add the present setting to the input, to get the value to set.",
        view.command(spot, format!("sysctl {names}")),
    );
}

/// The three numbers of a sysctl such as `tcp_mem`.
pub fn triple(view: &View, spot: Spot, setting: &str) -> Option<[u64; 3]> {
    let numbers = view.sysctl(spot, setting)?.split(' ').map(|word| word.parse().ok());
    numbers.collect::<Option<Vec<u64>>>()?.try_into().ok()
}

/// The remedy of raising `tcp_mem` or `udp_mem`: to double, and clear of the `level` in use.
pub fn raise_memory(view: &View, finding: &mut Finding, setting: &str, level: &str) {
    let text = format!(
        "If the sockets need that memory and the host has the RAM, raise {setting} (in pages, and host-wide)."
    );
    let Some(now) = triple(view, view.nowhere(), setting) else {
        finding.remedy(text, None);
        return ask_for_settings(view, view.nowhere(), finding, setting);
    };
    let used = view.peak_level(level).unwrap_or(0);
    let factor = used.div_ceil(now[1].max(1)).max(1).saturating_mul(2);
    let larger = now.map(|pages| pages.saturating_mul(factor));
    set_on_host(finding, text, &[(setting, Value::Triple(larger))]);
}

/// A command for the spot's device, which `write` gets quoted; none if the input names no device.
pub fn for_device(view: &View, spot: Spot, write: impl FnOnce(&str) -> String) -> Option<String> {
    view.device_name(spot).map(|name| view.command(spot, write(&shell_word(name))))
}

/// The remedy of setting host-wide sysctls, both as a command and for `tune`.
pub fn set_on_host(finding: &mut Finding, text: impl Into<String>, values: &[(&str, Value)]) {
    let text = text.into();
    let command = sysctl_fixes(finding, None, &text, values);
    finding.remedy(text, command);
}

/// The same for a sysctl of the spot's namespace.
pub fn set_in_namespace(
    view: &View,
    spot: Spot,
    finding: &mut Finding,
    text: impl Into<String>,
    value: (&str, Value),
) {
    let text = text.into();
    let command = sysctl_fixes(finding, Some(spot), &text, &[value]);
    finding.remedy(text, view.command(spot, command));
}

/// The same for a setting of the spot's device.
pub fn set_on_device(
    view: &View,
    spot: Spot,
    finding: &mut Finding,
    text: impl Into<String>,
    (knob, new): (DeviceKnob, Value),
) {
    let why = text.into();
    finding.remedy(&why, for_device(view, spot, |device| knob.command(device, &new)));
    let knob = view.device_name(spot).map(|name| Knob::Device(name.to_owned(), knob));
    finding.fixes.extend(knob.map(|knob| Fix { spot: Some(spot), knob, new, why }));
}

fn sysctl_fixes(
    finding: &mut Finding,
    spot: Option<Spot>,
    why: &str,
    values: &[(&str, Value)],
) -> String {
    let mut command = "sysctl -w".to_owned();
    for (name, new) in values {
        command += &format!(" {name}={}", shell_word(&new.to_string()));
        let knob = Sysctl::named(name).map(Knob::Sysctl);
        finding.fixes.extend(knob.map(|knob| Fix {
            spot,
            knob,
            new: new.clone(),
            why: why.into(),
        }));
    }
    command
}

/// Makes a plan, shows it, and asks before it changes anything.
pub const TUNE: &str = "dropsleuth tune plan --out plan.json && dropsleuth tune apply plan.json";

pub fn owned_by(finding: &mut Finding, owner: Option<&Process>) {
    finding.place.pid = owner.map(|owner| owner.pid);
    finding.place.process = owner.map(|owner| owner.name.clone());
}

/// Says so if the owner of a queue is stopped, since no tuning helps then.
pub fn resume_if_stopped(finding: &mut Finding, owner: Option<&Process>) -> bool {
    let Some(owner) = owner.filter(|owner| owner.is_stopped()) else { return false };
    finding.remedy(
        format!("{owner} is stopped, by a signal or a debugger: let it continue."),
        format!("kill -CONT {}", owner.pid),
    );
    true
}

/// All packets that came to a place, from the number that got through it over the same time.
pub fn out_of(loss: &Loss, passed: Option<Change>) -> Option<u64> {
    passed.filter(|passed| passed.is_total() == loss.is_total())?.value().checked_add(loss.packets)
}

pub fn is_ipv6(loss: &Loss) -> bool {
    loss.has_site(|site| site.ethertype == ETHERTYPE_IPV6)
        || loss.counters.iter().any(|(name, _)| name.starts_with("Ip6"))
}

pub fn route_lookup(view: &View, loss: &Loss) -> String {
    let lookup = match loss.destinations().first() {
        Some(address) => format!("ip route get {address}"),
        None if is_ipv6(loss) => "ip -6 route show".to_owned(),
        None => "ip route show".to_owned(),
    };
    view.command(loss.spot, lookup)
}

pub fn cite_log(finding: &mut Finding, lines: &[&LogLine]) {
    let Some(first) = lines.first() else { return };
    let repeats = match lines.len() as u64 - 1 {
        0 => String::new(),
        more => format!(" and {} like it", count(more, "line")),
    };
    finding.cite(format!("the kernel logged \"{}\"{repeats}", first.text), first.origin.as_ref());
}

/// Whether kernel messages are the only evidence of a cause. The log is host-wide, so on a live host
/// it never outweighs a counter that could be read; in pasted text they may be of different times.
pub fn log_stands_alone(view: &View, ledger: &Ledger, cause: Cause, counter: Counter) -> bool {
    let is_counted = || view.namespace_spots().any(|spot| counter.change(view, spot).is_some());
    let is_reported = ledger
        .findings()
        .iter()
        .any(|finding| finding.cause == cause && finding.severity == Severity::Loss);
    !(is_reported || view.recording.scoped || view.is_live() && is_counted())
}
