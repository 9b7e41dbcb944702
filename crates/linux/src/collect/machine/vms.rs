//! Telling a virtual machine, its name and its manager from a process's command line.

use dropsleuth_core::model::{Role, Vm};

use super::files;

pub fn identify(pid: u32) -> Option<Vm> {
    // Reading a command line takes the process's memory lock, so leave other programs alone.
    monitor(files::read(format!("/proc/{pid}/comm")).ok()?.trim())?;
    let line = files::read(format!("/proc/{pid}/cmdline")).ok()?;
    let mut vm = from_arguments(&line.split('\0').collect::<Vec<_>>())?;
    if let (Some("openstack"), Some(domain)) = (vm.manager.as_deref(), &vm.id) {
        let status = files::read(format!("/run/libvirt/qemu/{domain}.xml")).unwrap_or_default();
        vm.name = nova_name(&status).or(vm.name);
    }
    Some(vm)
}

pub fn role(thread: &str, in_vm: bool) -> Role {
    let is_vcpu = ["CPU ", "ALL CPUs/", "fc_vcpu", "vcpu"].iter().any(|s| thread.starts_with(s));
    match in_vm {
        _ if thread.starts_with("vhost-") => Role::Vhost,
        true if is_vcpu => Role::Vcpu,
        true => Role::Emulator,
        false => Role::Other,
    }
}

fn monitor(program: &str) -> Option<&'static str> {
    match program {
        "kvm" | "qemu" | "qemu-kvm" => Some("qemu"),
        _ if program.starts_with("qemu-system") => Some("qemu"),
        _ if program.starts_with("firecracker") => Some("firecracker"),
        _ if program.starts_with("cloud-hyperviso") => Some("cloud-hypervisor"),
        _ => None,
    }
}

fn from_arguments(arguments: &[&str]) -> Option<Vm> {
    let monitor = monitor(arguments.first()?.rsplit('/').next()?)?;
    let value = |flag: &str| {
        arguments.iter().enumerate().find_map(|(at, argument)| {
            match argument.strip_prefix('-')?.trim_start_matches('-').strip_prefix(flag)? {
                "" => arguments.get(at + 1).copied(),
                rest => rest.strip_prefix('='),
            }
        })
    };
    let mentions = |text| arguments.iter().any(|argument| argument.contains(text));
    let name = match monitor {
        "qemu" => value("name").and_then(qemu_name),
        "firecracker" => value("id").map(str::to_owned),
        _ => value("api-socket").and_then(socket_name),
    };
    let (manager, id) = match monitor {
        "qemu" if mentions("/qemu-server/") => (Some("proxmox"), value("id").map(str::to_owned)),
        "qemu" if mentions("product=OpenStack") => (Some("openstack"), name.clone()),
        "qemu" if mentions("id=charmonitor") => (Some("libvirt"), name.clone()),
        _ => (None, None),
    };
    Some(Vm { name, monitor: monitor.into(), manager: manager.map(Into::into), id })
}

/// From `guest=web-3,debug-threads=on` or `web-3,process=x`. A doubled comma is a comma.
fn qemu_name(option: &str) -> Option<String> {
    let option = option.replace(",,", "\0");
    let named = option.split(',').find_map(|part| part.strip_prefix("guest="));
    let name = named.or_else(|| option.split(',').next().filter(|first| !first.contains('=')))?;
    Some(name.replace('\0', ",")).filter(|name| !name.is_empty())
}

/// Cloud Hypervisor has no names, but its socket or that socket's directory is named for the VM.
fn socket_name(option: &str) -> Option<String> {
    let path = option.split(',').next()?.trim_start_matches("path=");
    let mut parts = path.trim_end_matches(".socket").trim_end_matches(".sock").rsplit('/');
    let is_generic = |part: &str| {
        ["", "api", "ch", "clh", "clh-api", "cloud-hypervisor", "run", "tmp", "var"].contains(&part)
    };
    parts.find(|part| !is_generic(part) && !part.starts_with("fd=")).map(str::to_owned)
}

/// The name that its owner gave an OpenStack instance; the domain is only `instance-0000002a`.
fn nova_name(domain_xml: &str) -> Option<String> {
    let name = domain_xml.split_once("<nova:name>")?.1.split_once('<')?.0;
    let entities =
        [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&apos;", "'"), ("&amp;", "&")];
    Some(entities.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn described(line: &str) -> Option<String> {
        let vm = from_arguments(&line.split(' ').collect::<Vec<_>>())?;
        let known = [Some(vm.monitor), vm.name, vm.manager, vm.id];
        Some(known.map(|part| part.unwrap_or("-".into())).join(" "))
    }

    #[test]
    fn each_manager_has_its_own_way_to_name_a_machine() {
        let monitor = "-chardev socket,id=charmonitor,fd=31";
        let cases = [
            ("qemu-system-x86_64 -m 64".into(), "qemu - - -"),
            ("qemu-system-aarch64 --name a,,b,process=x".into(), "qemu a,b - -"),
            (
                format!("/usr/libexec/qemu-kvm -name guest=web-3,debug-threads=on {monitor}"),
                "qemu web-3 libvirt web-3",
            ),
            (
                format!("kvm -name guest=instance-2a -smbios type=1,product=OpenStack {monitor}"),
                "qemu instance-2a openstack instance-2a",
            ),
            (
                "/usr/bin/kvm -id 101 -name db,debug-threads=on -pidfile /run/qemu-server/101.pid"
                    .into(),
                "qemu db proxmox 101",
            ),
            ("/firecracker --id=fn-7 --api-sock /run/a".into(), "firecracker fn-7 - -"),
            (
                "cloud-hypervisor --api-socket path=/run/vm/ci-4/clh-api.sock".into(),
                "cloud-hypervisor ci-4 - -",
            ),
        ];
        for (line, expected) in cases {
            assert_eq!(described(&line).as_deref(), Some(expected), "{line}");
        }
        assert_eq!(described("openvpn -name web-3"), None);
        assert_eq!(nova_name("<nova:name>a &amp; b</nova:name>").as_deref(), Some("a & b"));
    }
}
