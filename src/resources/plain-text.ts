/** Text that a terminal or a page will only show: no escape sequence, and nothing that reorders what is around it. */
export function plain(text: string): string {
  return text.replace(/\r(?=\n)/g, '').replace(/[^\P{Cc}\n\t]|[\u202a-\u202e\u2066-\u2069]/gu, '\ufffd');
}
