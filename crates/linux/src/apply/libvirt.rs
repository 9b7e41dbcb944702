//! Pinning through `virsh`, since libvirt's cgroups overrule a plain change of affinity.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use dropsleuth_core::plan::Value;

use super::Gone;

const URI: &str = "LIBVIRT_DEFAULT_URI";

/// The CPUs of a vCPU, or of the emulator.
pub fn pinning(domain: &str, vcpu: Option<u32>) -> Result<String> {
    let table = virsh(domain, vcpu, &[])?;
    table.split_whitespace().last().map(str::to_owned).context("virsh printed nothing")
}

pub fn pin(domain: &str, vcpu: Option<u32>, cpus: &Value) -> Result<()> {
    virsh(domain, vcpu, &["--cpulist", &cpus.to_string()]).map(drop)
}

fn virsh(domain: &str, vcpu: Option<u32>, more: &[&str]) -> Result<String> {
    let mut command = Command::new("virsh");
    command.env(URI, std::env::var_os(URI).unwrap_or("qemu:///system".into())).env("LC_ALL", "C");
    match vcpu {
        Some(vcpu) => command.args(["--quiet", "vcpupin", "--vcpu", &vcpu.to_string()]),
        None => command.args(["--quiet", "emulatorpin"]),
    };
    command.args(["--live", "--domain", domain]).args(more).stdin(Stdio::null());
    let output = command.output().context("cannot run virsh")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    if ["failed to get domain", "not running"].iter().any(|words| complaint.contains(words)) {
        bail!(Gone(format!("the domain {domain} is not running")));
    } else if !output.status.success() {
        bail!("virsh: {}", complaint.trim().trim_start_matches("error: "));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
