//! Telling which tun, tap or macvtap a descriptor belongs to.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use dropsleuth_core::model::{Device, NetnsId};
use rustix::fs::{self, Mode, OFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::files;
use super::process::{Descriptor, Target};

/// `/dev/net/tun`, which all tuns and taps are opened through.
pub const TUN: Target = Target::CharDevice { major: 10, minor: 200 };

/// The namespace of the tun that a descriptor is attached to, which need not be its holder's.
///
/// Needs Linux 5.6 and root.
#[allow(unsafe_code)]
pub fn namespace_of_tun(held: Descriptor) -> Option<NetnsId> {
    // Copying a socket would change its cgroup marks, so make sure of what this is.
    (held.target() == TUN).then_some(())?;
    let process = pidfd_open(Pid::from_raw(held.pid as i32)?, PidfdFlags::empty()).ok()?;
    let tun = pidfd_getfd(process, held.fd as i32, PidfdGetfdFlags::empty()).ok()?;
    (fs::fstat(&tun).ok()?.st_rdev == fs::makedev(10, 200)).then_some(())?;
    const TUNGETDEVNETNS: libc::Ioctl = 0x54e3;
    // SAFETY: the descriptor is an open tun, and this request takes no argument.
    let namespace = unsafe { libc::ioctl(tun.as_raw_fd(), TUNGETDEVNETNS) };
    // SAFETY: on success the request returns a new descriptor that nothing else owns.
    let namespace = (namespace >= 0).then(|| unsafe { OwnedFd::from_raw_fd(namespace) })?;
    Some(fs::fstat(namespace).ok()?.st_ino)
}

/// The character device of a macvtap or ipvtap in the calling thread's namespace.
pub fn char_device(device: &Device) -> Option<Target> {
    let kind = device.kind.as_deref().filter(|kind| matches!(*kind, "macvtap" | "ipvtap"))?;
    let sysfs = private_sysfs().or_else(|_| File::open("/sys").map(OwnedFd::from)).ok()?;
    let read = |file: &str| {
        let path = format!("class/net/{}/{file}", device.name);
        let file = fs::openat(&sysfs, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        files::read_open(&file.ok()?.into()).ok()
    };
    // `/sys` may show another namespace, with a device of the same name and index.
    (Some(read("address")?.trim()) == device.mac.as_deref()).then_some(())?;
    let number = read(&format!("{kind}/tap{}/dev", device.ifindex?))?;
    let (major, minor) = number.trim().split_once(':')?;
    Some(Target::CharDevice { major: major.parse().ok()?, minor: minor.parse().ok()? })
}

/// A sysfs that shows this thread's namespace. It is attached nowhere, and ends when closed.
pub fn private_sysfs() -> io::Result<OwnedFd> {
    mount_sysfs(MountAttrFlags::MOUNT_ATTR_RDONLY)
}

pub fn mount_sysfs(flags: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = mount::fsopen("sysfs", FsOpenFlags::FSOPEN_CLOEXEC)?;
    mount::fsconfig_create(&context)?;
    Ok(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, flags)?)
}
