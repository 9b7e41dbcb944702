//! Turns the findings of a recording into a plan.

use super::layout::Reader;
use super::{DeviceKnob, Fix, Knob, Plan, Setting, Step, Value, cpus, steering};
use crate::model::Recording;
use crate::plan::Channel;
use crate::report::{Cause, Finding, Severity};
use crate::view::{ReaderVerdict, Spot, View};

/// With `spread`, every NIC's work is spread over the CPUs, even if nothing calls for it yet.
pub fn plan(recording: &Recording, ignore: &[Cause], spread: bool) -> Plan {
    let view = View::new(recording);
    let mut report = crate::diagnose(recording);
    report.ignore(ignore);
    report.findings.retain(|finding| finding.severity != Severity::Harmless);
    let mut plan = Plan { host: recording.host.name.clone(), ..Plan::default() };
    if recording.scoped {
        let spots = view.namespace_spots().filter(|&spot| view.namespace(spot).seen.is_some());
        let name = |spot| netns_of(&view, spot).map(|name| name.unwrap_or("1".to_owned()));
        plan.watched = spots.filter_map(name).collect();
    }
    let readers: Vec<Reader> =
        report.findings.iter().filter_map(|finding| short_of_cpu(&view, finding)).collect();
    for finding in &report.findings {
        add_remedies(&mut plan, &view, finding);
    }
    if let Some(machine) = view.machine() {
        cpus::plan(&mut plan, &view, &machine, &readers);
        steering::plan(&mut plan, &view, &machine, &report.findings, spread);
    }
    let commands: Vec<String> = plan.steps.iter().filter_map(device_command).collect();
    let is_planned = |command: &String| commands.iter().any(|planned| command.ends_with(planned));
    plan.manual.retain(|manual| !manual.command.as_ref().is_some_and(is_planned));
    plan
}

fn device_command(step: &Step) -> Option<String> {
    let Knob::Device(device, knob) = &step.setting.knob else { return None };
    Some(knob.command(device, &step.new))
}

/// How a plan names the spot's namespace; `None` if nothing leads there.
pub(super) fn netns_of(view: &View, spot: Spot) -> Option<Option<String>> {
    let namespace = view.namespace(spot).seen?;
    match namespace.name.clone().or(namespace.path.clone()) {
        _ if namespace.is_host => Some(None),
        None if view.is_live() => None,
        name => Some(name),
    }
}

pub(super) fn spot_of(view: &View, finding: &Finding) -> Option<Spot> {
    let place = &finding.place;
    let netns = view.namespace_spots().find(|&spot| view.namespace(spot).label == place.netns)?;
    let mut spots = view.devices_in(netns).map(|(spot, _)| spot);
    spots.find(|&spot| view.device_name(spot) == place.device.as_deref())
}

fn add_remedies(plan: &mut Plan, view: &View, finding: &Finding) {
    let mut done = Vec::new();
    for fix in &finding.fixes {
        if let Some(step) = step_for(view, finding.cause, fix) {
            plan.add(step);
            done.push(&fix.why);
        }
    }
    // A remedy that points to this very command would only send the reader in a circle.
    let is_circular = |command: &String| command.contains("dropsleuth tune");
    for remedy in finding.remedies.iter().filter(|remedy| !done.contains(&&remedy.text)) {
        if !remedy.command.as_ref().is_some_and(is_circular) {
            plan.by_hand(finding.cause, &remedy.text, remedy.command.clone());
        }
    }
}

fn step_for(view: &View, cause: Cause, fix: &Fix) -> Option<Step> {
    let spot = fix.spot.unwrap_or(view.nowhere());
    let old = recorded(view, spot, &fix.knob)?;
    let netns = if fix.knob.is_in_namespace() { netns_of(view, spot)? } else { None };
    // Remedies only ever raise a limit; somebody else may have raised it further.
    let new = if fix.new.number() < old.number() { old.clone() } else { fix.new.clone() };
    let step = Step::new(cause, Setting { netns, knob: fix.knob.clone() }, old, new, &fix.why);
    Some(Step { optional: matches!(fix.knob, Knob::SocketBuffer { .. }), ..step })
}

/// The value that the recording last saw.
fn recorded(view: &View, spot: Spot, knob: &Knob) -> Option<Value> {
    let number = |number: Option<u32>| Some(Value::Number(number?.into()));
    match knob {
        Knob::Sysctl(sysctl) => knob.parse(view.sysctl(spot, sysctl.name)?),
        Knob::SocketBuffer { socket: inode, .. } => {
            let mut open = view.namespace(spot).sockets.iter().filter(|socket| !socket.closed);
            open.find(|socket| socket.facts.inode == Some(*inode))?.facts.limit.map(Value::Number)
        }
        Knob::Device(_, knob) => {
            let device = &view.device(spot)?.facts;
            match knob {
                DeviceKnob::Txqueuelen => number(device.txqueuelen),
                DeviceKnob::RxRing => number(device.rings.as_ref()?.rx),
                DeviceKnob::Channels(Channel::Combined) => {
                    number(device.channels.as_ref()?.combined)
                }
                DeviceKnob::Offload(name) => {
                    device.offloads.get(name.as_str()).map(|&on| Value::Switch(on))
                }
                _ => None,
            }
        }
        _ => None,
    }
}

/// The reader of a full tap, if better CPUs would help it.
fn short_of_cpu(view: &View, finding: &Finding) -> Option<Reader> {
    let spot = spot_of(view, finding).filter(|_| finding.cause == Cause::TAP_QUEUE_FULL)?;
    let task = view.reader(spot)?;
    let competitors = match view.reader_verdict(spot) {
        ReaderVerdict::Starved { competitors, .. } => competitors,
        ReaderVerdict::Saturated { .. } if task.vm.is_some() => Vec::new(),
        _ => return None,
    };
    Some(Reader { pid: task.process.pid, tap: spot, competitors })
}
