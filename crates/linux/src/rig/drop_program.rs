//! A BPF program of two instructions that drops every packet.

use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use libbpf_rs::libbpf_sys as sys;
use libbpf_rs::{TC_INGRESS, TcHookBuilder, Xdp, XdpFlags};

use super::{check, index_of};

const XDP_DROP: i32 = 1;
const TC_ACT_SHOT: i32 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hook {
    /// XDP in the driver.
    Xdp,
    /// XDP as the kernel emulates it for any driver.
    GenericXdp,
    TcIngress,
}

/// Attaches the program to `device`, where it stays until the device goes.
pub fn drop_everything(device: &str, hook: Hook) -> Result<()> {
    let index = index_of(device)?;
    if hook == Hook::TcIngress {
        let program = load(sys::BPF_PROG_TYPE_SCHED_CLS, TC_ACT_SHOT)?;
        let mut ingress = TcHookBuilder::new(program.as_fd()).ifindex(index).hook(TC_INGRESS);
        ingress.create()?.attach()?;
    } else {
        let program = load(sys::BPF_PROG_TYPE_XDP, XDP_DROP)?;
        let mode = if hook == Hook::Xdp { XdpFlags::DRV_MODE } else { XdpFlags::SKB_MODE };
        Xdp::new(program.as_fd()).attach(index, mode)?;
    }
    Ok(())
}

fn load(kind: sys::bpf_prog_type, verdict: i32) -> Result<OwnedFd> {
    let instruction =
        |code: u32, imm| sys::bpf_insn { code: code as u8, imm, ..Default::default() };
    let return_verdict = [
        instruction(sys::BPF_ALU64 | sys::BPF_MOV | sys::BPF_K, verdict),
        instruction(sys::BPF_JMP | sys::BPF_EXIT, 0),
    ];
    // SAFETY: the strings are terminated, the pointer and the count describe `return_verdict`,
    // and libbpf accepts null for its options.
    let descriptor = check(unsafe {
        sys::bpf_prog_load(
            kind,
            c"lab_drop_all".as_ptr(),
            c"Dual MIT/GPL".as_ptr(),
            return_verdict.as_ptr(),
            return_verdict.len() as _,
            std::ptr::null_mut(),
        )
    })
    .context("cannot load a BPF program")?;
    // SAFETY: the descriptor was just created, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
