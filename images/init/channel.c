// Messages are lines: "weft1 VERB STREAM LENGTH PAYLOAD", with newlines and backslashes escaped in the payload. A daemon
// may die in the middle of one. The next begins with a newline, and the length shows that the rest was cut off.
#include "init.h"
#include <glob.h>

#define BACKED_UP (64 * 1024)

int channel = -1;
static char input[8 << 20], output[1 << 20];
static size_t input_length, output_length;

void open_channel(void) {
  // The port appears a moment after its driver has loaded.
  for (glob_t found; channel < 0; globfree(&found)) {
    if (glob("/dev/vport*p1", 0, NULL, &found) == 0) channel = open(found.gl_pathv[0], O_RDWR | O_CLOEXEC | O_NONBLOCK);
    if (channel < 0) usleep(2000);
  }
}

bool channel_is_backed_up(void) { return output_length > BACKED_UP; }
bool channel_has_output(void) { return output_length > 0; }
void drop_output(void) { output_length = 0; }

void send_bytes(const char *verb, unsigned stream, const char *bytes, size_t length) {
  if (output_length + 2 * length + 64 > sizeof output) return;
  char *to = output + output_length;
  to += sprintf(to, "\nweft1 %s %u %zu ", verb, stream, length);
  for (const char *end = bytes + length; bytes < end; bytes++) {
    if (*bytes == '\n' || *bytes == '\\') *to++ = '\\';
    *to++ = *bytes == '\n' ? 'n' : *bytes;
  }
  *to++ = '\n';
  output_length = to - output;
}

void send_text(const char *verb, unsigned stream, const char *format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  send_bytes(verb, stream, text, strlen(text));
}

void flush_channel(void) {
  size_t sent = 0;
  for (ssize_t count; sent < output_length && (count = write(channel, output + sent, output_length - sent)) > 0;)
    sent += count;
  memmove(output, output + sent, output_length -= sent);
}

static void take_line(char *line, char *end, void (*handle)(Message *)) {
  char verb[16];
  size_t length;
  int header = 0;
  Message message = {.verb = verb};
  *end = 0;
  if (sscanf(line, "weft1 %15s %u %zu%n", verb, &message.stream, &length, &header) != 3 || line[header] != ' ') return;
  char *to = message.at = line + header + 1;
  for (char *from = to; from < end; from++) {
    if (*from == '\\' && *++from == 'n') *from = '\n';
    *to++ = *from;
  }
  *(message.end = to) = 0;
  if ((size_t)(to - message.at) == length) handle(&message);
}

void read_channel(void (*handle)(Message *)) {
  ssize_t count;
  for (int turn = 0; turn < 16 && (count = read(channel, input + input_length, sizeof input - input_length)) > 0; turn++) {
    char *line = input, *from = input + input_length, *end = from + count;
    for (char *newline; (newline = memchr(from, '\n', end - from)); line = from = newline + 1)
      take_line(line, newline, handle);
    input_length = (size_t)(end - line) % sizeof input;
    if (line != input) memmove(input, line, input_length);
  }
}

// The next field, or an empty one after the last.
char *field(Message *message) {
  if (message->at >= message->end) return message->end;
  char *text = message->at;
  message->at += strlen(text) + 1;
  return text;
}
