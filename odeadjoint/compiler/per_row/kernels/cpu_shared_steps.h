// The forward kernel for rows that share their steps, on a CPU. Each thread takes a run of groups, and the threads meet
// once for each norm. All state is in the caller's workspace, so the kernel can return for Ctrl-C and then go on.

extern "C" int sched_yield();

constexpr int SPINS_BEFORE_YIELDING = 4096;

struct Member {
  SolveMemory memory;
  Group group;
  alignas(64) scalar norms[2][MOST_NORMS];  // summed over the lanes. Rounds alternate, so one barrier is enough.
};

// The workspace holds a `Member` for each group, and then temporaries for each thread.
extern "C" int worker_bytes() { return sizeof(Member); }
extern "C" int thread_bytes() { return sizeof(Temporaries<1>); }

struct AllGroups {
  Queue& queue;
  Member* members;
  Index first, stop, threads, deadline, round = 0;

  template <class Work> void each(Work work) {
    for (Index i = first; i < stop; ++i) work(members[i].memory, members[i].group);
  }

  // The order of the terms does not depend on the number of threads.
  template <class Work> auto sum(Work work) {
    decltype(work(members->memory, members->group)) norms;
    constexpr int COUNT = sizeof(norms) / sizeof(real);
    const int side = round % 2;
    for (Index i = first; i < stop; ++i) {
      norms = work(members[i].memory, members[i].group);
      for (int k = 0; k < COUNT; ++k) {
        scalar sum = 0;
        for (int lane = 0; lane < LANES && members[i].group.rows.exists[lane]; ++lane) sum += norms.at[k][lane];
        members[i].norms[side][k] = sum;
      }
    }
    if (first == 0) queue.is_late[side] = time(0) >= deadline;
    meet();
    for (int k = 0; k < COUNT; ++k) {
      scalar sum = 0;
      for (Index i = 0; i < queue.arguments.workers; ++i) sum += members[i].norms[side][k];
      norms.at[k] = number(sum);
    }
    return norms;
  }

  void meet() {
    const Index all = ++round * threads;
    __atomic_fetch_add(&queue.arrivals, 1, __ATOMIC_RELEASE);
    for (int spins = 0; __atomic_load_n(&queue.arrivals, __ATOMIC_ACQUIRE) < all; ++spins) {
      if (spins > SPINS_BEFORE_YIELDING) sched_yield(), spins = 0;
    }
  }

  const Motion& motion() const { return members[first].group.now; }
  bool pauses() const { return round > 0 && queue.is_late[(round - 1) % 2]; }
};

extern "C" void solve(Queue* queue) {
  const Arguments a = queue->arguments;
  // OpenMP may start fewer threads than were asked for.
  const Index threads = queue->team_size ? queue->team_size() : queue->threads, groups = a.workers;
  const Index thread = __atomic_fetch_add(&queue->tickets, 1, __ATOMIC_RELAXED), first = thread * groups / threads;
  AllGroups batch = {*queue, (Member*)a.workspace, first, (thread + 1) * groups / threads, threads, time(0) + 2};
  int segment = queue->segment;
  Temporaries<1>& own = ((Temporaries<1>*)(batch.members + groups))[thread];
  for (Index i = first; i < batch.stop; ++i) {
    auto& [m, group, norms] = batch.members[i];
    m.frames = own.frames, m.scratch = own.scratch;
    if (!queue->calls) start_group(m, a, group, i * LANES);
  }
  const bool is_done = integrate(batch, a, segment);
  if (thread == 0) queue->segment = segment, queue->next = is_done ? groups : 0;
}
