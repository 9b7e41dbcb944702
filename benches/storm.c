// storm COUNT FILE: overflows a UDP socket over loopback until at least COUNT datagrams are lost, and
// writes to FILE: when it started (ns), the datagrams lost, and the CPU time of each (ns).
//
// The time is that of the median batch, which other work on the machine hardly moves, plus what
// the parent process, the tracer, used meanwhile.
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { BATCH = 500 };

static long long now(clockid_t clock)
{
	struct timespec time;
	clock_gettime(clock, &time);
	return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static int ascending(const void *a, const void *b)
{
	long long left = *(const long long *)a, right = *(const long long *)b;
	return (left > right) - (left < right);
}

int main(int argc, char **argv)
{
	long long started = now(CLOCK_REALTIME);
	if (argc != 3)
		errx(2, "usage: storm COUNT FILE");
	// The first batch fills the socket.
	long batches = atol(argv[1]) / BATCH + 1;
	long long *times = calloc(batches, sizeof(*times));

	struct sockaddr_in address = { AF_INET, htons(7000), { htonl(INADDR_LOOPBACK) } };
	int receiver = socket(AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
	int sender = socket(AF_INET, SOCK_DGRAM, 0);
	int buffer = 4096;
	clockid_t parent;
	if (!times || setsockopt(receiver, SOL_SOCKET, SO_RCVBUF, &buffer, sizeof(buffer)) ||
	    bind(receiver, (void *)&address, sizeof(address)) ||
	    connect(sender, (void *)&address, sizeof(address)) ||
	    clock_getcpuclockid(getppid(), &parent))
		err(2, "set-up");

	char payload[64] = { 0 };
	long lost = 0;
	long long parent_before = now(parent);
	for (long batch = 0; batch < batches; batch++) {
		long long before = now(CLOCK_THREAD_CPUTIME_ID);
		for (int i = 0; i < BATCH; i++)
			lost += send(sender, payload, sizeof(payload), 0) > 0;
		times[batch] = now(CLOCK_THREAD_CPUTIME_ID) - before;
	}
	double parent_time = now(parent) - parent_before;
	while (recv(receiver, payload, sizeof(payload), 0) > 0)
		lost--;

	qsort(times, batches, sizeof(*times), ascending);
	FILE *out = fopen(argv[2], "w");
	if (!out)
		err(2, "%s", argv[2]);
	fprintf(out, "%lld %ld %.1f\n", started, lost,
		(double)times[batches / 2] / BATCH + parent_time / lost);
	return fclose(out) != 0;
}
