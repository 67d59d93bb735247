import { describe, expect, it } from 'vitest';
import { isInternal, isListed } from '../src/oci/addresses.js';
import { parseReference } from '../src/resources/image-reference.js';

const digest = `sha256:${'a'.repeat(64)}`;

describe('an image reference', () => {
  it.each([
    ['nginx:1.27', 'docker.io', 'library/nginx', { tag: '1.27' }],
    ['localhost:5000', 'docker.io', 'library/localhost', { tag: '5000' }],
    ['team/app', 'docker.io', 'team/app', { tag: 'latest' }],
    ['index.docker.io/nginx', 'docker.io', 'library/nginx', { tag: 'latest' }],
    ['localhost/app', 'localhost', 'app', { tag: 'latest' }],
    ['Reg.Example.com:5000/a/b__c/d--e:V1', 'reg.example.com:5000', 'a/b__c/d--e', { tag: 'V1' }],
    ['[::1]:5000/app', '[::1]:5000', 'app', { tag: 'latest' }],
    [`nginx@${digest}`, 'docker.io', 'library/nginx', { digest }],
    [`example.com/app:1@${digest}`, 'example.com', 'app', { tag: '1', digest }],
  ])('%s is read as Docker reads it', (text, host, repository, version) => {
    expect(parseReference(text)).toStrictEqual({ host, repository, ...version });
  });

  it('is not for a registry if it is a plain name', () => {
    expect(parseReference('nginx')).toBeUndefined();
  });

  it.each([
    ...['a/App', 'a:', 'a:-x', 'a:1\n', 'a//b', '/a', 'a/', 'a/../b', '../a', '-x.com/a', 'a b:1', 'a@sha256:12'],
    ...['https://example.com/a', 'u:p@example.com/a', 'example.com:99999/a', '[:::]/a', `a/${'b'.repeat(255)}`],
  ])('%j is refused', (text) => {
    expect(() => parseReference(text)).toThrow(expect.objectContaining({ code: 'invalid' }));
  });
});

describe('an address', () => {
  const own = ['203.0.113.7', '2001:db8::7'];

  it.each([
    ...['0.0.0.0', '127.8.9.1', '10.1.2.3', '172.31.255.255', '192.168.0.1', '169.254.1.1', '100.64.0.1', '224.0.0.1'],
    ...['255.255.255.255', '::', '::1', 'fe80::1', 'fe80::1%eth0', 'fd00::1', 'ff02::1', '::ffff:10.0.0.1'],
    ...['::ffff:7f00:1', '64:ff9b::a00:1', '2002:a00:1::', '203.0.113.7', '2001:db8:0::7', 'nonsense'],
  ])('%s is internal', (address) => expect(isInternal(address, own)).toBe(true));

  it.each(['203.0.113.8', '172.32.0.1', '100.128.0.1', '2001:db8::8'])('%s is not internal', (address) =>
    expect(isInternal(address, own)).toBe(false),
  );

  it.each([
    ['https://reg.example/x', true],
    ['https://reg.example:2379/', false],
    ['http://reg.example/', false],
    ['https://store.example:9000/', true],
    ['https://auth.example/', true],
    ['https://auth.example:444/', false],
    ['https://x.store.example/', false],
  ])("%s is among an allowed registry's hosts: %s", (url, listed) => {
    expect(isListed(new URL(url), new URL('https://reg.example'), ['Store.example', 'auth.example:443'])).toBe(listed);
  });
});
