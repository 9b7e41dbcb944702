//! Configuration that makes a plan outlast a reboot.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Knob, Plan, Step, Value};
use crate::setting::{Command, set_sysctls};
use crate::text::shell_word;

#[derive(Debug, Default, Serialize)]
pub struct Export {
    pub files: Vec<Snippet>,
    /// For each step that no file can hold, what to do instead.
    pub left_out: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Snippet {
    pub name: String,
    /// Where it goes.
    pub install: String,
    pub text: String,
}

const HEADER: &str = "# Written by dropsleuth tune export\n";

pub fn export(plan: &Plan) -> Export {
    let (mut sysctls, mut rules, mut left_out) = (String::new(), String::new(), Vec::new());
    let mut domains: BTreeMap<&str, String> = BTreeMap::new();
    for step in &plan.steps {
        let Step { cause, setting, old, new, .. } = step;
        let comment = format!("# {cause}; it was {old}\n");
        match (&setting.netns, &setting.knob, udev_rule(step)) {
            (None, Knob::Sysctl(sysctl), _) => {
                let line = format!("{} = {new}", sysctl.name);
                sysctls += &format!("{comment}{line}\n");
                if sysctl.name.starts_with("net.netfilter.") && !rules.contains(ON_CONNTRACK) {
                    rules += ON_CONNTRACK;
                }
            }
            (None, _, Some(rule)) => rules += &format!("{comment}ACTION==\"add\", {rule}\n"),
            (_, Knob::VcpuPin { domain, vcpu }, _) => {
                let pin = format!("  <vcpupin vcpu='{vcpu}' cpuset='{new}'/>\n");
                domains.entry(domain).or_default().push_str(&pin);
            }
            (_, Knob::EmulatorPin { domain }, _) => {
                let pin = format!("  <emulatorpin cpuset='{new}'/>\n");
                domains.entry(domain).or_default().push_str(&pin);
            }
            _ => left_out.push(format!("{setting}: {}", instead(step))),
        }
    }
    let host_files = [
        ("90-dropsleuth.conf", "sysctl.d", sysctls),
        ("90-dropsleuth.rules", "udev/rules.d", rules),
    ];
    let host_files = host_files.into_iter().filter(|(.., text)| !text.is_empty());
    let host_files = host_files.map(|(name, folder, text)| Snippet {
        name: name.to_owned(),
        install: format!("copy it to /etc/{folder}/"),
        text: format!("{HEADER}{text}"),
    });
    let domains = domains.into_iter().map(|(domain, pins)| Snippet {
        name: format!("libvirt-{domain}.xml"),
        install: format!("merge it into the domain with: virsh edit {}", shell_word(domain)),
        text: format!("<cputune>\n{pins}</cputune>\n"),
    });
    Export { files: host_files.chain(domains).collect(), left_out }
}

const ON_CONNTRACK: &str = "# Conntrack's settings exist only once its module is loaded\n\
    ACTION==\"add\", SUBSYSTEM==\"module\", KERNEL==\"nf_conntrack\", \
    RUN+=\"/sbin/sysctl -q -p /etc/sysctl.d/90-dropsleuth.conf\"\n";

fn udev_rule(Step { setting, new, .. }: &Step) -> Option<String> {
    match &setting.knob {
        // udev gives a meaning to most other characters.
        Knob::Device(device, knob) if device.chars().all(is_plain) => {
            let action = match knob.sysfs_file() {
                Some(file) => format!("ATTR{{{file}}}=\"{}\"", new.for_sysfs()),
                None => format!("RUN+=\"/sbin/{}\"", String::from(knob.command(device, new))),
            };
            // A NIC has just been given its name, and a tap was made with it.
            let rule = |key| format!("SUBSYSTEM==\"net\", {key}==\"{device}\", {action}");
            Some(format!("{}\nACTION==\"add\", NAME==\"\", {}", rule("NAME"), rule("KERNEL")))
        }
        Knob::Governor { cpu } => Some(format!(
            "SUBSYSTEM==\"cpu\", KERNEL==\"cpu{cpu}\", ATTR{{cpufreq/scaling_governor}}=\"{new}\""
        )),
        _ => None,
    }
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || "-_.".contains(character)
}

fn instead(Step { setting, new, .. }: &Step) -> String {
    let when_made =
        |command: Command| format!("have whatever creates it run: {}", String::from(command));
    match &setting.knob {
        Knob::Sysctl(sysctl) => when_made(set_sysctls([(sysctl.name, new)])),
        Knob::Device(device, knob) => when_made(knob.command(device, new)),
        Knob::SocketBuffer { .. } => {
            format!("have the program ask for {} with SO_RCVBUF", new.number().unwrap_or(0) / 2)
        }
        Knob::Irqbalance if *new == Value::Switch(false) => {
            "systemctl disable --now irqbalance".to_owned()
        }
        Knob::Irqbalance => "systemctl enable --now irqbalance".to_owned(),
        Knob::IrqAffinity { .. } => {
            format!("its number can change at boot; find it by name, and give it CPUs {new}")
        }
        _ => format!("start it with taskset -c {new}, or with CPUAffinity={new} in its unit"),
    }
}
