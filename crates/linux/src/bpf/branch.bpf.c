// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Counts which way conditional jumps go, from kprobes on the jump instructions. x86-64 only.

#include "kernel.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

enum { CARRY = 0, PARITY = 2, ZERO = 6, SIGN = 7, OVERFLOW = 11 };

struct pt_regs {
	unsigned long ip, flags;
} __attribute__((preserve_access_index));

struct jump {
	u64 taken, not_taken;
	u64 truth_table; // one bit for each combination of the five flags: whether it jumps
};

struct {
	__uint(type, MAP_PERCPU_HASH);
	__uint(max_entries, 1); // set by user space
	__type(key, u64);
	__type(value, struct jump);
} jumps SEC(".maps");

SEC("kprobe")
int dropsleuth_jump(struct pt_regs *registers)
{
	// The processor is one byte on, past the breakpoint that stands in for the jump.
	u64 address = BPF_CORE_READ(registers, ip) - 1;
	u64 flags = BPF_CORE_READ(registers, flags);
	struct jump *jump = bpf_map_lookup_elem(&jumps, &address);
	if (!jump)
		return 0;
	u32 combination = (flags >> CARRY & 1) | (flags >> PARITY & 1) << 1 | (flags >> ZERO & 1) << 2 |
			  (flags >> SIGN & 1) << 3 | (flags >> OVERFLOW & 1) << 4;
	if (jump->truth_table >> combination & 1)
		jump->taken++;
	else
		jump->not_taken++;
	return 0;
}
