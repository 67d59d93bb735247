// Programs and connections that the host opens in a running guest. Each side sends only what the other has given it
// credit for, so one slow reader holds up no other session.
#include "init.h"
#include <sys/socket.h>

#define WINDOW (128 * 1024)
// Charged for each message of output, since the host holds more than its bytes.
#define MESSAGE_COST 512

typedef struct {
  unsigned stream;
  // 0 for a connection.
  pid_t pid;
  int in, out[2];
  bool terminal, input_over, exited;
  int code;
  char *input;
  size_t input_length;
  long credit;
} Session;

static Session sessions[MOST_SESSIONS];

#define each_session(session) for (Session *session = sessions; session < sessions + MOST_SESSIONS; session++)

static void shut(int *fd) {
  if (*fd >= 0) close(*fd);
  *fd = -1;
}

static void drop(Session *session) {
  if (session->pid > 0 && !session->exited) kill(-session->pid, SIGHUP);
  shut(&session->in);
  shut(&session->out[0]);
  shut(&session->out[1]);
  free(session->input);
  session->stream = 0;
}

static void resize(Session *session, Message *message) {
  struct winsize size = {0};
  size.ws_row = atoi(field(message));
  size.ws_col = atoi(field(message));
  ioctl(session->out[0], TIOCSWINSZ, &size);
}

static bool open_terminal(Session *session, int stdio[3], Message *message) {
  session->terminal = true;
  session->out[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
  if (session->out[0] < 0 || unlockpt(session->out[0])) return false;
  session->in = fcntl(session->out[0], F_DUPFD_CLOEXEC, 0);
  resize(session, message);
  for (int fd = 0; fd < 3; fd++) stdio[fd] = open(ptsname(session->out[0]), O_RDWR | O_NOCTTY | O_CLOEXEC);
  return stdio[2] >= 0;
}

static bool open_pipes(Session *session, int stdio[3]) {
  int *own[] = {&session->in, &session->out[0], &session->out[1]};
  for (int fd = 0, ends[2]; fd < 3; fd++) {
    if (pipe2(ends, O_CLOEXEC)) return false;
    stdio[fd] = ends[fd > 0];
    *own[fd] = ends[fd == 0];
  }
  return true;
}

// It gets the command's user, folder and environment, unless the message gives others.
static bool start_program(Session *session, Message *message) {
  Program program = command;
  if (!stopping) find_running_container(&program);
  List env = program.env, none = {0};
  program.args = program.env = none;
  int stdio[3] = {-1, -1, -1};
  bool open = true;
  for (int index = 0; index < env.count; index++) append(&program.env, env.items[index]);
  for (char *tag; *(tag = field(message));)
    if (!read_program_field(&program, tag, message) && is(tag, "terminal")) open = open_terminal(session, stdio, message);
  if (!session->terminal) open = open_pipes(session, stdio);
  session->pid = open ? spawn(&program, stdio, session->terminal, NULL) : -1;
  for (int fd = 0; fd < 3; fd++) shut(&stdio[fd]);
  free(program.args.items);
  free(program.env.items);
  return session->pid > 0;
}

static bool start_connection(Session *session, Message *message) {
  session->out[0] = connect_to(atoi(field(message)));
  return session->out[0] >= 0 && (session->in = fcntl(session->out[0], F_DUPFD_CLOEXEC, 0)) >= 0;
}

static Session *find(unsigned stream) {
  each_session(session) if (session->stream == stream) return session;
  return NULL;
}

static void start(Message *message) {
  Session *session = find(0);
  if (!session) {
    send_text("refused", message->stream, "it has %d sessions open already", MOST_SESSIONS);
    return;
  }
  Session fresh = {.stream = message->stream, .in = -1, .out = {-1, -1}, .input = malloc(WINDOW), .credit = WINDOW};
  *session = fresh;
  if (session->input && (is(message->verb, "exec") ? start_program : start_connection)(session, message)) {
    fcntl(session->in, F_SETFL, O_NONBLOCK);
    for (int which = 0; which < 2; which++) fcntl(session->out[which], F_SETFL, O_NONBLOCK);
    send_text("opened", session->stream, "");
  } else {
    send_text("refused", session->stream, "%s", strerror(errno));
    drop(session);
  }
}

void handle_session(Message *message) {
  Session *session = find(message->stream);
  size_t length = message->end - message->at;
  if (!session) {
    if (is(message->verb, "exec") || is(message->verb, "connect")) start(message);
  } else if (is(message->verb, "in") && session->input_length + length <= WINDOW) {
    memcpy(session->input + session->input_length, message->at, length);
    session->input_length += length;
  } else if (is(message->verb, "eof")) session->input_over = true;
  else if (is(message->verb, "credit")) session->credit += atol(field(message));
  else if (is(message->verb, "resize")) resize(session, message);
  else if (is(message->verb, "close")) drop(session);
}

static bool may_send(const Session *session) { return session->credit > 0 && !channel_is_backed_up(); }

// Fills in what there is to wait for, and returns the count.
int watch_sessions(struct pollfd *fds) {
  int count = 0;
  each_session(session) {
    if (!session->stream) continue;
    if (session->input_length > 0 && session->in >= 0) fds[count].fd = session->in, fds[count++].events = POLLOUT;
    for (int which = 0; which < 2 && may_send(session); which++) fds[count].fd = session->out[which], fds[count++].events = POLLIN;
  }
  return count;
}

static void pass_input(Session *session) {
  if (session->input_length > 0) {
    ssize_t count = write(session->in, session->input, session->input_length);
    if (count < 0 && errno == EAGAIN) return;
    // Input that nobody reads any more is thrown away.
    if (count < 0) count = session->input_length;
    memmove(session->input, session->input + count, session->input_length -= count);
    send_text("credit", session->stream, "%zd", count);
  }
  if (!session->input_over || session->input_length > 0 || session->in < 0) return;
  if (session->terminal && write(session->in, "\4", 1) < 0 && errno == EAGAIN) return;
  shutdown(session->in, SHUT_WR);
  shut(&session->in);
}

static void pass_output(Session *session, int which) {
  static char bytes[16 * 1024];
  while (session->out[which] >= 0 && may_send(session)) {
    ssize_t count = read(session->out[which], bytes, sizeof bytes);
    // What the program left running in the background does not keep the session open.
    if (count < 0 && errno == EAGAIN && !session->exited) return;
    if (count <= 0) {
      shut(&session->out[which]);
      if (!session->pid) send_text("eof", session->stream, "");
      return;
    }
    session->credit -= count + MESSAGE_COST;
    send_bytes(which ? "err" : "out", session->stream, bytes, count);
  }
}

void serve_sessions(void) {
  // Each round begins one further on, so that a busy session cannot starve those after it.
  static unsigned round;
  round++;
  for (unsigned index = 0; index < MOST_SESSIONS; index++) {
    Session *session = &sessions[(index + round) % MOST_SESSIONS];
    if (!session->stream) continue;
    pass_input(session);
    pass_output(session, 1);
    pass_output(session, 0);
    if (session->out[0] >= 0 || session->out[1] >= 0 || !(session->pid ? session->exited : session->in < 0)) continue;
    send_text("exit", session->stream, "%d", session->code);
    drop(session);
  }
}

void session_ended(pid_t pid, int status) {
  each_session(session) {
    if (!session->stream || session->pid != pid) continue;
    session->exited = true;
    session->code = exit_code(status);
  }
}

void close_sessions(void) { each_session(session) if (session->stream) drop(session); }
