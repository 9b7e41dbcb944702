//! The host and its settings: sysctl, uname, uptime, os-release, and files of one value under /proc and /sys.

use dropsleuth_core::parse::procfs;

use crate::text::block::{Block, Row};
use crate::text::command::device_in_path;
use crate::text::facts::{Format, Owner};
use crate::text::words::{integer, only_if, starts_with_any};

/// The rest of `net.` is the same in every namespace, or does not bear on loss.
const HOST_WIDE: &[&str] = &[
    "core.rmem_",
    "core.wmem_",
    "core.netdev_",
    "tcp_mem",
    "udp_mem",
    "gc_thresh",
    "nf_conntrack_max",
    "nf_conntrack_buckets",
];
const OTHER_SYSCTLS: &[&str] =
    &["abi.", "crypto.", "debug.", "dev.", "fs.", "kernel.", "sunrpc.", "user.", "vm."];
const OS_RELEASE: &[&str] =
    &["NAME=", "VERSION", "ID=", "ID_LIKE=", "HOME_URL=", "SUPPORT_URL=", "BUG_REPORT_URL="];

pub fn read(block: &mut Block, row: &Row) -> Option<()> {
    if let Some(name) = row.text.strip_prefix("PRETTY_NAME=") {
        block.facts.recording.host.os = Some(name.trim_matches('"').to_owned());
        return Some(());
    }
    if starts_with_any(row.text, OS_RELEASE) || uname(block, row).is_some() {
        return Some(());
    }
    if let Some(seconds) = uptime(block, row) {
        block.facts.recording.host.uptime.get_or_insert(seconds);
        return Some(());
    }
    if let Some((name, value)) =
        row.text.split_once('=').filter(|(name, _)| !name.trim().contains([' ', ':']))
    {
        return sysctl(block, name.trim(), value);
    }
    // `grep . FILE...` puts the path before the value.
    match row.text.split_once(':').filter(|(path, _)| path.starts_with('/')) {
        Some((path, value)) => file_value(block, path, value.trim()),
        None => file_value(block, &block.command.path.clone()?, row.text),
    }
}

fn is_release(word: &str) -> bool {
    let mut parts = word.split(['.', '-', '+']);
    let major = parts.next().and_then(integer).is_some_and(|major| (2..20).contains(&major));
    major
        && parts.by_ref().take(2).filter_map(integer).count() == 2
        && word.parse::<std::net::IpAddr>().is_err()
}

fn uname(block: &mut Block, row: &Row) -> Option<()> {
    let (name, release) = match row.words[..] {
        ["Linux", name, release, ..] if is_release(release) => {
            (Some(name).filter(|name| *name != "version"), release)
        }
        ["Linux" | "Kernel:" | "kernel:", release, ..] if is_release(release) => (None, release),
        [release]
            if is_release(release)
                && (release.contains('-') || block.command.runs("uname") > 0) =>
        {
            (None, release)
        }
        _ => return None,
    };
    let host = &mut block.facts.recording.host;
    host.kernel = Some(release.to_owned());
    host.kernel_build =
        row.text.find('#').map(|at| row.text[at..].to_owned()).or(host.kernel_build.take());
    host.name = name.map(str::to_owned).or(host.name.take());
    Some(())
}

/// `/proc/uptime`, `uptime -p`, or the line that `uptime`, `w` and `top` begin with.
fn uptime(block: &Block, row: &Row) -> Option<u64> {
    const UNITS: &[(&str, u64)] =
        &[("min", 60), ("hour", 3600), ("day", 86_400), ("week", 604_800), ("year", 31_536_000)];
    if row.words[0] != "up" && !row.text.contains("load average") {
        let alone = Some(row.text).filter(|_| block.command.runs("uptime") > 0);
        return procfs::uptime_line(row.text.strip_prefix("/proc/uptime:").or(alone)?);
    }
    let span = |part: &str| match part.split_whitespace().collect::<Vec<_>>()[..] {
        [clock] => {
            let (hours, minutes) = clock.split_once(':')?;
            integer(hours)?.checked_mul(60)?.checked_add(integer(minutes)?)?.checked_mul(60)
        }
        [number, unit] => {
            integer(number)?.checked_mul(UNITS.iter().find(|(name, _)| unit.starts_with(name))?.1)
        }
        _ => None,
    };
    row.text.split_once("up ")?.1.split(',').map_while(span).reduce(u64::saturating_add)
}

fn sysctl(block: &mut Block, name: &str, value: &str) -> Option<()> {
    let value = value.split_whitespace().collect::<Vec<_>>().join(" ");
    let name = match name {
        "net.nf_conntrack_max" | "net.ipv4.netfilter.ip_conntrack_max" => {
            "net.netfilter.nf_conntrack_max"
        }
        "net.ipv4.ip_forward" => "net.ipv4.conf.all.forwarding",
        name => name,
    };
    let is_per_device =
        name.contains(".conf.") || name.contains(".neigh.") && !name.contains(".default.");
    if name == "kernel.osrelease" {
        block.facts.recording.host.kernel = Some(value);
    } else if name.ends_with("_conntrack_count") {
        block.facts.namespace().conntrack.get_or_insert_default().entries = Some(integer(&value)?);
    } else if !name.starts_with("net.") {
        only_if(starts_with_any(name, OTHER_SYSCTLS))?;
    } else if HOST_WIDE.iter().any(|part| name.contains(part)) {
        block.facts.set_sysctl(true, name, value);
    } else if !name.ends_with("_key")
        && (!is_per_device || name.ends_with(".rp_filter") || name.ends_with(".forwarding"))
    {
        block.facts.set_sysctl(false, name, value);
    }
    Some(())
}

fn file_value(block: &mut Block, path: &str, value: &str) -> Option<()> {
    if let Some((_, name)) = path.split_once("proc/sys/") {
        return sysctl(block, &name.replace('.', "\0").replace('/', ".").replace('\0', "/"), value);
    }
    let device =
        block.facts.device_index(device_in_path(path).filter(|_| !path.contains("net/bonding/"))?);
    let file = path.rsplit('/').next()?;
    let facts = block.facts.device(device);
    match file {
        _ if path.contains("/statistics/") => {
            block.count(Format::Sysfs, Owner::Link(device), file, integer(value)?)
        }
        "mtu" => facts.mtu = Some(value.parse().ok()?),
        "tx_queue_len" => facts.txqueuelen = Some(value.parse().ok()?),
        "carrier" => facts.carrier = Some(value == "1"),
        _ => only_if(!value.contains(' ') || file == "slaves")?,
    }
    Some(())
}
